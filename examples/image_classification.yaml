# Classify images.
# For your own images, with one folder per class, add: data.preset=null data.train=photos data.eval=null
model: google/vit-base-patch16-224
task: image_classification
data:
  preset: cifar10
  train: uoft-cs/cifar10
  eval: uoft-cs/cifar10
batch: 8
optimizer: {lr: 1e-4, warmup: 0.1}
