"""Tracing an unmodified model, cutting it, and running one segment."""
