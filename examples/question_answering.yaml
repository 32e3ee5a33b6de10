# Extract the answer to a question from a paragraph.
model: distilbert/distilbert-base-uncased
task: question_answering
data:
  preset: squad
  train: rajpurkar/squad
  eval: rajpurkar/squad
batch: 8
optimizer: {lr: 1e-4, warmup: 0.1}
