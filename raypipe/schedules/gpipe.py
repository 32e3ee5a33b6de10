"""GPipe (Huang et al. 2019): all forward passes, then all backward passes."""

from raypipe.schedules.base import PassOrder, alternate
from raypipe.schedules.plan import Plan


def orders(plan: Plan, segment: int) -> list[PassOrder]:
    return [alternate(plan.agg, ahead=plan.agg)]
