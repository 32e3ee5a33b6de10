# Adapt an encoder to your own text. The masks change with each epoch.
model: distilbert/distilbert-base-uncased
task: masked_lm
data:
  preset: wikitext2
  train: Salesforce/wikitext
  eval: Salesforce/wikitext
  max_length: 128
batch: 16
