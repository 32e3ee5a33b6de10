# All weights of a model of 8B, at six bytes each, on three cards of 24 GB.
# Train with:          raypipe train examples/full-8b.yaml data.train=chats.jsonl
# Plan, with no GPU:   raypipe plan examples/full-8b.yaml model=examples/configs/llama-3.1-8b
model: meta-llama/Llama-3.1-8B-Instruct
task: causal_lm
data:
  max_length: 4096
device: cuda
stages: 3
memory: 22.5GiB
precision: bf16
batch: 8
weight_precision: bf16
optimizer:
  name: adamw8bit
  lr: 1e-5
