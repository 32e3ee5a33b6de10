# The config of `make demo`, which trains distilgpt2 on Python's reference manual.
# demo_text.py writes the two data files.
model: distilbert/distilgpt2
task: causal_lm
data:
  train: runs/demo-text/train.txt
  eval: runs/demo-text/eval.txt
  max_length: 128
stages: 2
batch: 8
steps: 24
optimizer:
  lr: 2e-4
eval_at_start: true
