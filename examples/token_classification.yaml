# Tag the named entities of WNUT 2017, whose CoNLL files are at github.com/leondz/emerging_entities_17.
# Your own files may be CoNLL too, or rows with tokens and tags.
model: distilbert/distilbert-base-uncased
task: token_classification
data:
  train: wnut17train.conll
  eval: emerging.dev.conll
batch: 16
epochs: 2
optimizer: {lr: 1e-4, warmup: 0.1}
