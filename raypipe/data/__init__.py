"""From a user's files to memory-mapped rows, and from rows to the micro-batches of each step."""
