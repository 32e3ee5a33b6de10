# Summarize a news article in one sentence. Evaluation generates the summaries and scores them with ROUGE.
model: google-t5/t5-small
task: seq2seq
data:
  preset: xsum
  train: EdinburghNLP/xsum
  eval: EdinburghNLP/xsum:validation[:500]
  max_length: 256
  max_target_length: 64
batch: 8
eval_batch: 32
generate: {num_beams: 2}
optimizer: {lr: 1e-3}
