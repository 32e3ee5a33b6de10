"""Cutting an unmodified Hugging Face model into segments, and loading and saving a stage's share of it."""
