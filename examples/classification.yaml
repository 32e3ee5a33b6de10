# Classify whether two sentences are paraphrases.
# For your own files with text and label columns, add: data.preset=null data.train=a.csv data.eval=b.csv
model: distilbert/distilbert-base-uncased
task: classification
data:
  preset: glue/mrpc
  train: nyu-mll/glue
  eval: nyu-mll/glue
  max_length: 128
batch: 32
epochs: 2
optimizer: {lr: 5e-5, warmup: 0.1}
