"""Proves that a program runs to its end on any transport."""

from collections import deque
from collections.abc import Sequence

from raypipe.schedules.program import Instruction, MessageKey, Op, Program, ProgramError


def check_program(program: Program) -> None:
    """Raise ProgramError if `program` could deadlock, mix up two messages or lose one.

    The program is played through under the strictest rules: there are no tags and no buffers, and a send and its
    receive block each other. No step of this involves a choice, so one success covers every timing. Skipping the empty
    micro-batches of a short batch removes both ends of their transfers, and leaves a program that passes too.
    """
    if program.lag:
        # This many steps fill the pipeline, go round once more, and drain it.
        program = program.unroll(program.lag + 2)
    checker = ProgramChecker(len(program.stages))
    checker.check_part(program.stages)
    checker.check_end()


class ProgramChecker:
    """Checks a program that is written a part at a time. A message may wait on a stage from one part to a later one."""

    def __init__(self, stages: int) -> None:
        self._held_messages: list[set[MessageKey]] = [set() for _ in range(stages)]

    def check_part(self, instructions_by_stage: Sequence[Sequence[Instruction]]) -> None:
        """Raise ProgramError unless the next part runs to its end."""
        queues = [deque(instructions) for instructions in instructions_by_stage]
        while any(queues):
            made_progress = False
            for stage, queue in enumerate(queues):
                if queue and _try_next_instruction(stage, queues, self._held_messages):
                    made_progress = True
            if not made_progress:
                positions = "; ".join(f"stage {stage} at {queue[0]}" for stage, queue in enumerate(queues) if queue)
                raise ProgramError(f"Deadlock: {positions}")

    def check_end(self) -> None:
        """Raise ProgramError if the parts so far have left a message behind."""
        if any(self._held_messages):
            raise ProgramError(f"Messages are never consumed: {[sorted(keys) for keys in self._held_messages]}")


def _try_next_instruction(stage: int, queues: list[deque[Instruction]], held_messages: list[set[MessageKey]]) -> bool:
    """Execute a stage's next instruction unless it is blocked, and return whether it ran.

    A receive runs only together with its send, on the sender's turn.
    """
    instruction = queues[stage][0]
    peer = instruction.peer
    if peer is not None:
        if not queues[peer] or not _is_matching_transfer(instruction, queues[peer][0]):
            return False
        _execute(queues[peer].popleft(), held_messages[peer])
    _execute(queues[stage].popleft(), held_messages[stage])
    return True


def _is_matching_transfer(send: Instruction, receive: Instruction) -> bool:
    """Return whether these are a send and its receive. Raise ProgramError if they name different messages."""
    if send.op is not Op.SEND or receive.op is not Op.RECEIVE or receive.peer != send.stage:
        return False
    if send.inputs != receive.outputs:
        raise ProgramError(
            f"Stage {send.stage} sends {send.inputs} where stage {receive.stage} expects {receive.outputs}"
        )
    return True


def _execute(instruction: Instruction, held: set[MessageKey]) -> None:
    """Replace an instruction's inputs by its outputs among the messages that its stage holds."""
    if not held.issuperset(instruction.inputs):
        raise ProgramError(f"Stage {instruction.stage} reaches {instruction} without all of {instruction.inputs}")
    held.difference_update(instruction.inputs)
    held.update(instruction.outputs)
