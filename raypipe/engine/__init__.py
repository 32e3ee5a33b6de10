"""A stage executing its program. Start with `worker`, which holds one whole training step."""
