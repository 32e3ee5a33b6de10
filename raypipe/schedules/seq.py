"""One micro-batch at a time, so that only one stage ever works: the baseline."""

from raypipe.schedules.base import Order, alternate
from raypipe.schedules.plan import Plan


def orders(plan: Plan, segment: int) -> list[Order]:
    return [alternate(plan.agg, ahead=0)]
