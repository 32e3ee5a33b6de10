"""Sweeps on Ray Tune: from a grid to trials, each a run that reserves all its stages at once."""
