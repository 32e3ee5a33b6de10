# Learn from single answers that are marked good or bad.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: kto
data:
  train: trl-lib/kto-mix-14k
  eval: trl-lib/kto-mix-14k:test
lora: true
batch: 16
optimizer:
  lr: 5e-5
