# Go on with BART's pretraining, on your own text.
model: facebook/bart-base
task: denoising
data:
  preset: wikitext2
  train: Salesforce/wikitext
  eval: Salesforce/wikitext
  max_length: 256
batch: 8
