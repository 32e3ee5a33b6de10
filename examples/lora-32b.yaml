# LoRA on a model of 32B in 16 bits, on four cards of 24 GB.
# Train with:          raypipe train examples/lora-32b.yaml data.train=chats.jsonl
# Plan, with no GPU:   raypipe plan examples/lora-32b.yaml model=examples/configs/qwen2.5-32b
model: Qwen/Qwen2.5-32B-Instruct
task: causal_lm
data:
  max_length: 8192
device: cuda
stages: 4
memory: 22.5GiB
precision: bf16
batch: 8
lora: true
frozen_precision: bf16
optimizer:
  lr: 1e-4
