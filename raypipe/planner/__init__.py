"""The planner chooses the cuts, the placement, the schedule, `agg` and recomputation for a job and its hardware.

Start with `choose_plan` in `choose.py`. A plan is found in this order:

1. `layout.py` checks what the user fixed: the numbers of stages and segments, the cuts and the placement.
2. `hardware.py` supplies the memory of each device, the speed of each link and the cost of each unit. For that,
   `profiler.py` runs the model one unit at a time, while `measure.py` counts it or `timing.py` times it. The results
   make up a `CostModel` (`costs.py`).
3. `placements.py` proposes layouts, and `balance.py` moves their cuts until the stages carry equal loads.
4. `search.py` tries the balanced layouts under each schedule, and refines the best. It judges a candidate by the
   simulated step of `forecast.py`, to which `staleness.py` adds the costs of an asynchronous algorithm.
   For each candidate, `recomputation.py` finds the fewest blocks to recompute, at the costs of `segment_costs.py`.
5. `describe.py` draws the chosen step.

`sharing.py` plans for trials that share a pipeline, with `shared_memory.py` and `shared_balance.py`.

`cpu_pooling.py` only corrects the timings on CPUs, and can be skipped on a first reading.
"""
