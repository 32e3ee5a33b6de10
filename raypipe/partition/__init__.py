"""Cutting an unmodified model into segments, with no code for any one architecture.

Read segment.py first: it runs part of a model by calling the model's own `forward` and skipping the rest. units.py
intercepts the calls of the model's layers, and ghost.py and output_specs.py make the outputs of the skipped ones.
tracing.py finds out beforehand what must cross each cut, and records that in the `ModelGraph` of graph.py.
recomputation.py lets a block keep only its inputs.
"""
