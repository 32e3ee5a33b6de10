# Train a model that scores an answer, on pairs of a better and a worse one.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: reward
data:
  train: trl-lib/ultrafeedback_binarized
  eval: trl-lib/ultrafeedback_binarized:test
lora: true
batch: 16
optimizer:
  lr: 2e-4
