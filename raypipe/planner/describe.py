"""Describes a plan to the user: a chart of its simulated step, and by how much it exceeds the memory."""

from collections.abc import Sequence

from raypipe.planner.forecast import compute_excess_bytes
from raypipe.schedules.plan import Plan
from raypipe.schedules.program import Op
from raypipe.schedules.simulate import Simulation

CHART_LEGEND = (
    "F forward, B backward, W weight gradients, R sum over replicas, U update, . idle; case alternates by micro-batch"
)
_CHART_LETTERS = {Op.FORWARD: "F", Op.BACKWARD: "B", Op.WEIGHT_GRADS: "W", Op.WAIT_ALL_REDUCE: "R", Op.STEP: "U"}
_CHART_COLUMNS = 100


def draw_chart(simulation: Simulation) -> tuple[str, ...]:
    """Return a simulated step as a line of text for each stage, with time running to the right."""
    lines = [["."] * _CHART_COLUMNS for _ in simulation.idle]
    for instruction, start, end in simulation.timeline:
        letter = _CHART_LETTERS.get(instruction.op, "U")
        if instruction.micro is not None and instruction.micro % 2 == 1:
            letter = letter.lower()
        first_column = round(start / simulation.seconds * _CHART_COLUMNS)
        end_column = round(end / simulation.seconds * _CHART_COLUMNS)
        for column in range(first_column, end_column):
            lines[instruction.stage][column] = letter
    return tuple("".join(line) for line in lines)


def describe_shortage(plan: Plan, memory: Sequence[int]) -> str | None:
    """Return a sentence that says by how much the worst stage exceeds its `memory`, or None if every stage fits."""
    excess_bytes = compute_excess_bytes(plan, memory)
    stage = max(range(plan.stages), key=lambda stage: (excess_bytes[stage], stage))
    if not excess_bytes[stage]:
        return None
    needed = format_bytes(memory[stage] + excess_bytes[stage])
    limit = format_bytes(memory[stage])
    excess = format_bytes(excess_bytes[stage])
    total = "" if needed == limit else f"{needed}, which is "
    return f"Stage {stage} is predicted to need {total}{excess} more than its {limit} of memory."


def format_bytes(count: int) -> str:
    """Return a number of bytes in GiB, MiB or KiB, such as "1.5 GiB"."""
    if count >= 2**30:
        return f"{count / 2**30:.1f} GiB"
    if count >= 2**20:
        return f"{count / 2**20:.1f} MiB"
    return f"{count / 2**10:.1f} KiB"
