# The config of `make demo`, which teaches a chat model to answer an order with a ticket in JSON.
# demo_chats.py writes the two data files.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: causal_lm
data:
  train: runs/demo-chats/train.jsonl
  eval: runs/demo-chats/dev.jsonl
lora: true
stages: 2
batch: 4
steps: 24
optimizer:
  lr: 2e-3
# Together, these two show an answer from before the run and one from after it.
eval_at_start: true
generate:
  max_new_tokens: 24
