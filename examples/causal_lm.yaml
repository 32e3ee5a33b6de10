# Train a language model on plain text.
# For a chat model, use rows with a `messages` column, or with `prompt` and `completion` columns.
model: distilbert/distilgpt2
task: causal_lm
data:
  preset: wikitext2
  train: Salesforce/wikitext
  eval: Salesforce/wikitext
  max_length: 128
batch: 8
