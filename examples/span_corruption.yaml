# Continue T5's pretraining. Set data.train and data.eval to use your own text.
model: google-t5/t5-small
task: span_corruption
data:
  preset: wikitext2
  train: Salesforce/wikitext
  eval: Salesforce/wikitext
  max_length: 256
batch: 8
optimizer: {lr: 3e-4}
