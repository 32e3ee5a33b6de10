# QLoRA on a model of 70B, on two cards of 24 GB.
# Train with:          raypipe train examples/qlora-70b.yaml data.train=chats.jsonl
# Plan, with no GPU:   raypipe plan examples/qlora-70b.yaml model=examples/configs/llama-3.1-70b
model: meta-llama/Llama-3.1-70B-Instruct
task: causal_lm
data:
  max_length: 2048
device: cuda
stages: 2
memory: 22.5GiB
precision: bf16
batch: 8
lora: true
frozen_precision: nf4
optimizer:
  lr: 1e-4
