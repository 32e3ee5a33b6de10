# Find all the emotions in a comment. The files are those of GoEmotions: a text, and label numbers joined by commas.
# To give the numbers their names, add: data.labels=labels.txt
model: distilbert/distilbert-base-uncased
task: multi_label
data:
  train: train.tsv
  eval: dev.tsv
  max_length: 128
batch: 16
epochs: 2
optimizer: {lr: 8e-5, warmup: 0.1}
