# Learn the chosen answers and the preference at once, with no reference model.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: orpo
data:
  train: trl-lib/ultrafeedback_binarized
  eval: trl-lib/ultrafeedback_binarized:test
lora: true
batch: 16
optimizer:
  lr: 2e-4
