"""The operations that raypipe runs in place of torch's own, with the same results.

Read layers.py first: its linear and embedding layers add their weight gradients straight into `.grad`, at a moment
that the queue in weight_grads.py chooses. cross_entropy.py takes the loss from the logits of lazy_logits.py, a chunk
at a time. packed_weights.py makes a frozen weight in one of the forms of weight_formats.py look like any other.
adapters.py, norms.py and rotary.py have fused layers. Everything that only a CPU needs is in cpu.py and
cpu_attention.py. randomness.py derives seeds and isolates generators.
"""
