"""One micro-batch at a time, so that only one stage ever works: the baseline."""

from raypipe.schedules.base import PassOrder, alternate
from raypipe.schedules.plan import Plan


def orders(plan: Plan, segment: int) -> list[PassOrder]:
    return [alternate(plan.agg, ahead=0)]
