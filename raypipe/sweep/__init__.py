"""Sweeps on Ray Tune. Each trial is an ordinary run, which reserves all its stages at once.

Start with `run_sweep` in api.py. space.py reads the sweep file, trials.py lists its trials, preflight.py checks them,
and running.py has tuning.py hand them to Tune. Each then runs in the `PipelineTrainable` of trainable.py.

With `search.share`, sharing.py groups the trials that can share stages, and shared_trials.py runs those.
"""
