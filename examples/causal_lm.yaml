# A language model on running text. For a chat model, give rows with `messages`, or with `prompt` and `completion`.
model: distilbert/distilgpt2
task: causal_lm
data:
  preset: wikitext2
  train: Salesforce/wikitext
  eval: Salesforce/wikitext
  max_length: 128
batch: 8
