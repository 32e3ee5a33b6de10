"""One micro-batch at a time, so that only one stage ever works: the baseline."""

from raypipe.plan import Plan
from raypipe.schedules.base import Order, alternate


def orders(plan: Plan, segment: int) -> list[Order]:
    return [alternate(plan.agg, ahead=0)]
