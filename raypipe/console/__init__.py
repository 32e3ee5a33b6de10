"""Terminal output: progress, summaries, and capturing the logs of libraries."""
