"""Checkpoints: tensors keyed by parameter name, written by each stage, and committed by a manifest."""
