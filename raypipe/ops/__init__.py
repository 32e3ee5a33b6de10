"""Linear layers, embeddings and the loss. What only CPUs need is in cpu.py."""
