"""Decoding through the pipeline: greedy and beam search."""
