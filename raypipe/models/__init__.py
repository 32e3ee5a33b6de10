"""Loading a stage's part of a model, and making it ready to train.

Read loading.py first: it loads some of a model's weights from a `ModelSource` (hub.py or plain_module.py), and leaves
ghosts for the rest. trainable.py and lora.py decide what is trained. patches.py lists, in order, every change that is
made to a loaded model.

Three things may come on top of a plain checkpoint: towers for images or sound (towers.py), added tokens
(added_tokens.py), and an adapter that is trained on (saved_adapter.py).
"""
