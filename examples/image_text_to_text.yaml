# Answers to questions about images, with LoRA on the language model. The vision tower stays frozen.
# Each row has an image, a question and an answer, as in easy-VQA (github.com/vzhou842/easy-VQA).
model: HuggingFaceTB/SmolVLM-256M-Instruct
task: image_text_to_text
data:
  train: train.jsonl
  eval: test.jsonl
  # One tile of 512 pixels for each image. By default this processor makes up to 17.
  processor: {do_image_splitting: false}
lora: {r: 16, alpha: 32}
batch: 8
epochs: 1
optimizer: {lr: 5.0e-4, warmup: 0.05}
generate: {max_new_tokens: 8}
eval_at_start: true
