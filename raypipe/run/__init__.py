"""Config in, run folder out."""
