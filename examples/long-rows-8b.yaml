# LoRA on a model of 8B with rows of 32,768 tokens, on two cards of 24 GB.
# Train with:          raypipe train examples/long-rows-8b.yaml data.train=chats.jsonl
# Plan, with no GPU:   raypipe plan examples/long-rows-8b.yaml model=examples/configs/llama-3.1-8b
model: meta-llama/Llama-3.1-8B-Instruct
task: causal_lm
data:
  max_length: 32768
device: cuda
stages: 2
memory: 22.5GiB
precision: bf16
batch: 8
lora: true
frozen_precision: bf16
optimizer:
  lr: 2e-4
