"""Interleaved 1F1B (Narayanan et al. 2021): several segments a stage, so that the pipeline fills sooner."""

from raypipe.schedules.base import PassOrder, at_most
from raypipe.schedules.plan import Plan
from raypipe.schedules.program import Instruction, Op


def orders(plan: Plan, segment: int) -> list[PassOrder]:
    return at_most(2 * plan.depth(segment) + 1, plan.agg, until=Op.BACKWARD)


def rank(instruction: Instruction, stages: int) -> tuple[int, ...]:
    """Micro-batches go through the segments in groups of one for each stage."""
    backward, segment = instruction.op is not Op.FORWARD, instruction.segment or 0
    return backward, (instruction.micro or 0) // stages, -segment if backward else segment
