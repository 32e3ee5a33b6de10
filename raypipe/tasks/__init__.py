"""Tasks: how rows become examples, examples become micro-batches, and a model's output becomes a loss and metrics.

Read `base.py` first: `PipelineTask` is all that the engine knows of a task. `builtin/` has one file for each value of
the `task` setting, `common/` has their base classes and helpers, and `chat/` labels the answers of chats. `splits.py`
runs a task over the data and caches the examples. `user_task.py` and `plain_module.py` serve users who bring their own
loss.

The loss is taken in the task's `compute_loss` method, which the engine calls after the last segment's forward pass.
The five tasks that predict tokens share the one in `common/language_model.py`.

To add a task, subclass `HubTask` or a class from `common/` in a new file in `builtin/`, and list it in `registry.py`.
`builtin/regression.py` is a short example, and CONTRIBUTING.md has the remaining steps.

This file and `user_task.py` are part of `import raypipe`, so they must not import torch.
"""
