"""One pipeline stage at work: it executes its program of passes, transfers and optimizer steps. Nothing here knows Ray.

Read in this order:

1. `stage` builds a stage's model, optimizer and executor.
2. `executor` steps through the program, one instruction at a time.
3. `passes` runs a micro-batch forward and backward through a segment, and takes the loss.
4. `synchronous` ends a step: it reduces the gradients and steps the optimizer.

`asynchronous` takes the place of `synchronous` when the pipeline is not flushed between steps. `updater` is the
interface that the two share. `shared_stage` runs the stages of several trials on one device.
"""
