"""The pass that adds a send and a receive for every parcel that changes stage."""

from raypipe.schedules.merge import TimedInstruction
from raypipe.schedules.program import Instruction, Op


def add_communication(timeline: list[TimedInstruction], stages: int) -> tuple[tuple[Instruction, ...], ...]:
    """Each stage's instructions, with both ends of a transfer placed at the moment when its parcel is made.

    So receives are posted early. And as every stage's list is a part of one global sequence, no cycle of waits can
    form, even where a send blocks until its receive.
    """
    # A parcel may be taken in a later round, which counts its step differently.
    taker = {parcel._replace(step=0): each.stage for each, _, _ in timeline for parcel in each.inputs}
    events: list[tuple[float, bool, Instruction]] = []
    for instruction, start, end in timeline:
        events.append((start, True, instruction))
        for parcel in instruction.outputs:
            here, there = instruction.stage, taker[parcel._replace(step=0)]
            if here != there:
                step, micro = instruction.step, instruction.micro
                events.append((end, False, Instruction(Op.SEND, here, step, micro, peer=there, inputs=(parcel,))))
                events.append((end, False, Instruction(Op.RECEIVE, there, step, micro, peer=here, outputs=(parcel,))))
    events.sort(key=lambda event: event[:2])
    return tuple(tuple(each for _, _, each in events if each.stage == stage) for stage in range(stages))
