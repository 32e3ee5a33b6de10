"""The proof that a program runs to its end on any transport."""

from collections import deque

from raypipe.schedules.program import Instruction, MessageKey, Op, Program


class ProgramError(Exception):
    """A program would hang or lose a parcel. This is a fault in a schedule, never in a user's config."""


def check_program(program: Program) -> None:
    """Execute `program` under the harshest rules: no tags, no buffers, and a send and its receive block each other.

    No step of this execution involves a choice, so one success covers every timing. Skipping the empty slots of a
    short batch removes both ends of their transfers, and leaves a program that passes too.
    """
    if program.lag:  # enough steps to fill the pipeline, go round once more, and drain
        program = program.unrolled(program.lag + 2)
    queues = [deque(stage) for stage in program.stages]
    held: list[set[MessageKey]] = [set() for _ in queues]

    def execute(stage: int) -> None:
        instruction = queues[stage].popleft()
        if not held[stage].issuperset(instruction.inputs):
            raise ProgramError(f"Stage {stage} reaches {instruction} without all of {instruction.inputs}")
        held[stage].difference_update(instruction.inputs)
        held[stage].update(instruction.outputs)

    def advance(stage: int) -> bool:
        instruction = queues[stage][0]
        if instruction.peer is not None:
            other = queues[instruction.peer]
            if not (other and _meet(instruction, other[0])):
                return False
            execute(instruction.peer)
        execute(stage)
        return True

    while any(queues):
        moved = [advance(stage) for stage, queue in enumerate(queues) if queue]
        if not any(moved):
            stuck = "; ".join(f"stage {stage} at {queue[0]}" for stage, queue in enumerate(queues) if queue)
            raise ProgramError(f"Deadlock: {stuck}")
    if any(held):
        raise ProgramError(f"Parcels are never taken: {[sorted(parcels) for parcels in held]}")


def _meet(send: Instruction, receive: Instruction) -> bool:
    if (send.op, receive.op, receive.peer) != (Op.SEND, Op.RECEIVE, send.stage):
        return False
    if send.inputs != receive.outputs:
        raise ProgramError(
            f"Stage {send.stage} sends {send.inputs} where stage {receive.stage} expects {receive.outputs}"
        )
    return True
