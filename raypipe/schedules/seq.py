"""One micro-batch at a time, so that only one stage ever works: the baseline."""

from raypipe.plan import Plan
from raypipe.schedules.base import Order, alternate


def order(plan: Plan, segment: int) -> Order:
    return alternate(plan.agg, ahead=0)
