# Train a language model on plain text. For a chat model, see demo.yaml.
model: distilbert/distilgpt2
task: causal_lm
data:
  preset: wikitext2
  train: Salesforce/wikitext
  eval: Salesforce/wikitext
  max_length: 128
batch: 8
