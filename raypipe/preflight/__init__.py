"""Checks that run before training, on a tiny input and on dummy weights, so that they need little time or memory.

Start with `split`, which verifies that the cut model computes what the whole one does. `packing` and `caching` try two
speed-ups that not every model allows. `dummy_weights` builds the models for all three.
"""
