# Teach a chat model to prefer the chosen answer of each pair. docs/preferences.md has the whole job.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: dpo
data:
  train: trl-lib/ultrafeedback_binarized
  eval: trl-lib/ultrafeedback_binarized:test
lora: true
batch: 16
optimizer:
  lr: 5e-5
