# Continue BART's pretraining. Set data.train and data.eval to use your own text.
model: facebook/bart-base
task: denoising
data:
  preset: wikitext2
  train: Salesforce/wikitext
  eval: Salesforce/wikitext
  max_length: 256
batch: 8
