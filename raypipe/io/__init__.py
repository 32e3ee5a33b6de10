"""Files: local and remote paths, atomic writes, locks, text decoding and the cache."""
