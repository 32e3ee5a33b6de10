"""A simulated step as text: a line for each stage, with time running to the right."""

from raypipe.schedules.program import Op
from raypipe.schedules.simulate import Simulation

LEGEND = (
    "F forward, B backward, W weight gradients, R sum over replicas, U update, . idle; case alternates by micro-batch"
)
_LETTERS = {Op.FORWARD: "F", Op.BACKWARD: "B", Op.WEIGHT_GRADS: "W", Op.WAIT_ALL_REDUCE: "R", Op.STEP: "U"}
_WIDTH = 100


def chart(simulation: Simulation) -> tuple[str, ...]:
    lines = [["."] * _WIDTH for _ in simulation.idle]
    for instruction, start, end in simulation.timeline:
        letter = _LETTERS.get(instruction.op, "U")
        for column in range(*(round(time / simulation.seconds * _WIDTH) for time in (start, end))):
            lines[instruction.stage][column] = letter.lower() if (instruction.micro or 0) % 2 else letter
    return tuple("".join(line) for line in lines)
