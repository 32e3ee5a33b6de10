# Adapt an encoder to new text with masked language modelling. The masks are drawn again in each epoch.
model: distilbert/distilbert-base-uncased
task: masked_lm
data:
  preset: wikitext2
  train: Salesforce/wikitext
  eval: Salesforce/wikitext
  max_length: 128
batch: 16
