# Predict how similar two sentences are, on a scale from 0 to 5.
model: distilbert/distilbert-base-uncased
task: regression
data:
  preset: glue/stsb
  train: nyu-mll/glue
  eval: nyu-mll/glue
  max_length: 128
batch: 32
epochs: 2
optimizer: {lr: 5e-5, warmup: 0.1}
