"""Generating text through the pipeline, with no stage holding the whole model.

Start with `decoding`, which schedules the passes and their messages. `segment_decoder` runs one segment with its own
key-value cache, and `search` chooses the next tokens with the `generate` of transformers, and `sampling`.
"""
