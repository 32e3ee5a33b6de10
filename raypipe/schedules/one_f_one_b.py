"""1F1B (Narayanan et al. 2021): as fast as GPipe, with a bounded number of micro-batches in flight."""

from raypipe.schedules.base import PassOrder, alternate
from raypipe.schedules.plan import Plan


def orders(plan: Plan, segment: int) -> list[PassOrder]:
    later_stages = plan.placement[segment + 1 :]
    if all(stage == plan.placement[segment] for stage in later_stages):
        return [alternate(plan.agg, ahead=0)]
    # A stage that holds several segments may be busy with another when a micro-batch arrives. Twice as many in
    # flight cover that wait.
    slack = 1 if len(plan.segments) == plan.stages else 2
    return [alternate(plan.agg, ahead=slack * len(later_stages))]
