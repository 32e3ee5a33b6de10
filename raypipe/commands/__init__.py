"""The commands other than plain training: eval, export, plan, data, score, and a run inside Ray Train."""
