"""Choosing cuts, placement and schedule from measured costs."""
