"""A stage executing its program. Start with `worker`, then `synchronous` for the end of a step."""
