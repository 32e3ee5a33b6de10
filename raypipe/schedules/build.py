"""Builds the training and evaluation programs of a plan.

The passes of all stages are first put on one timeline. The end of the step follows them. Last, a send and a receive
are added for every message that changes stage, and the timeline is divided by stage.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from raypipe.schedules.algorithms import ASYNC_SCHEDULE
from raypipe.schedules.asynchronous import iter_beats
from raypipe.schedules.merge import merge_passes
from raypipe.schedules.plan import PassCosts, Plan
from raypipe.schedules.program import Instruction, MessageKey, MessageKind, Op, Program, TimedInstruction
from raypipe.schedules.synchronous import SCHEDULES, PassOrder, Schedule

# The pipeline drains after this many micro-batches of evaluation, which costs about (stages - 1) / 64 of its time.
EVALUATION_MICRO_BATCHES = 64
# Timelines are measured in whole ticks, which add up exactly, so that equal passes end at equal times.
_TICKS_PER_MICRO_BATCH = 1 << 20


def build_training_program(plan: Plan) -> Program:
    """Return the program of one round of training."""
    timeline = build_training_timeline(plan)
    return Program(_add_transfers(timeline, plan.stages), micro_batches_per_round=plan.agg)


def build_evaluation_program(plan: Plan) -> Program:
    """Return the program of one round of forward passes, with no more micro-batches in flight than 1F1B has."""
    plan = replace(plan, agg=EVALUATION_MICRO_BATCHES)
    timeline = _schedule_passes(plan, SCHEDULES["1f1b"], backward_op=Op.RELEASE, split_last_backward=False)
    return Program(_add_transfers(timeline, plan.stages), micro_batches_per_round=plan.agg)


def build_training_timeline(plan: Plan) -> list[TimedInstruction]:
    """Return one round of training without its transfers, in an order in which a single thread could run it."""
    if plan.schedule == ASYNC_SCHEDULE:
        return _build_async_timeline(plan)

    has_replicas = plan.replicas > 1
    timeline = _schedule_passes(plan, SCHEDULES[plan.schedule], Op.BACKWARD, split_last_backward=has_replicas)
    if has_replicas:
        timeline = _add_all_reduce_starts(timeline)
    now = max(timed.end for timed in timeline)
    for instruction in _build_end_of_step(plan):
        timeline.append(TimedInstruction(instruction, now, now + 1))
        now += 1
    return timeline


def _schedule_passes(
    plan: Plan, schedule: Schedule, backward_op: Op, split_last_backward: bool
) -> list[TimedInstruction]:
    """Return the timeline of a step's passes under a synchronous schedule, with `backward_op` for its backward ones."""
    instructions: list[Instruction] = []
    constraints: list[tuple[int, int]] = []
    for segment in range(len(plan.segments)):
        orders = schedule.orders(plan, segment)
        split_micros = _find_split_micro_batches(orders)
        if split_last_backward:
            split_micros.add(plan.agg - 1)

        targets = plan.targets(segment)
        orders_by_op = _order_by_op(plan.agg, split_micros)
        index_of = {}
        for order in orders_by_op:
            for op, micro in order:
                index_of[op, micro] = len(instructions)
                actual_op = backward_op if op is Op.BACKWARD else op
                instructions.append(_make_pass(plan, segment, targets, actual_op, micro, micro in split_micros))

        for order in orders + orders_by_op + _order_by_micro_batch(plan.agg, split_micros):
            for before, after in pairwise(order):
                constraints.append((index_of[before], index_of[after]))

    stages = plan.stages
    return merge_passes(
        instructions,
        constraints,
        duration=_make_tick_counter(plan),
        priority=lambda instruction: schedule.priority(instruction, stages),
    )


def _find_split_micro_batches(orders: list[PassOrder]) -> set[int]:
    """Return the micro-batches for which a schedule's orders name a WEIGHT_GRADS pass."""
    split_micros = set()
    for order in orders:
        for op, micro in order:
            if op is Op.WEIGHT_GRADS:
                split_micros.add(micro)
    return split_micros


def _order_by_op(agg: int, split_micros: set[int]) -> list[PassOrder]:
    """Return the orders by which each operation takes the micro-batches in turn. They name every pass once."""
    return [
        [(Op.FORWARD, micro) for micro in range(agg)],
        [(Op.BACKWARD, micro) for micro in range(agg)],
        [(Op.WEIGHT_GRADS, micro) for micro in sorted(split_micros)],
    ]


def _order_by_micro_batch(agg: int, split_micros: set[int]) -> list[PassOrder]:
    """Return the orders by which each micro-batch goes forward, then back, and then gets its weight gradients."""
    orders = []
    for micro in range(agg):
        order = [(Op.FORWARD, micro), (Op.BACKWARD, micro)]
        if micro in split_micros:
            order.append((Op.WEIGHT_GRADS, micro))
        orders.append(order)
    return orders


def _build_async_timeline(plan: Plan) -> list[TimedInstruction]:
    """Return one round of the asynchronous schedule. All stages begin each beat together."""
    count_ticks = _make_tick_counter(plan)
    targets = [plan.targets(segment) for segment in range(len(plan.segments))]
    stages = plan.stages
    clocks = [0.0] * stages
    timeline = []
    for beat in iter_beats(plan):
        clocks = [max(clocks)] * stages
        for op, segment, slot in beat:
            step, micro = divmod(slot, plan.agg)
            stage = plan.segments[segment].stage
            if op in (Op.FORWARD, Op.BACKWARD, Op.WEIGHT_GRADS):
                instruction = _make_pass(plan, segment, targets[segment], op, micro, split=True).shifted(step)
            else:
                instruction = Instruction(op, stage, step, segment=segment)
            start = clocks[stage]
            clocks[stage] = start + count_ticks(instruction)
            timeline.append(TimedInstruction(instruction, start, clocks[stage]))
    return sorted(timeline, key=attrgetter("start"))


def _make_pass(plan: Plan, segment: int, targets: list[int], op: Op, micro: int, split: bool) -> Instruction:
    """Return one pass of a segment, with its messages. `targets` are the segments that it sends activations to."""
    stage = plan.segments[segment].stage
    if op is Op.WEIGHT_GRADS:
        return Instruction(op, stage, micro=micro, segment=segment)

    if op is Op.FORWARD:
        kind = MessageKind.ACTIVATIONS
        senders = list(plan.segments[segment].sources)
        receivers = targets
    else:
        kind = MessageKind.GRADIENTS
        senders = targets
        receivers = list(plan.segments[segment].sources)
    inputs = tuple([MessageKey(kind, sender, segment, micro=micro) for sender in senders])
    outputs = tuple([MessageKey(kind, segment, receiver, micro=micro) for receiver in receivers])
    return Instruction(
        op, stage, micro=micro, segment=segment, inputs=inputs, outputs=outputs, defers_weight_grads=split
    )


def _make_tick_counter(plan: Plan) -> Callable[[Instruction], float]:
    """Return a function that gives an instruction's duration in ticks, from the counted work of its segment."""
    total_work = sum(sum(segment.work) for segment in plan.segments)
    work_per_tick = total_work / _TICKS_PER_MICRO_BATCH or 1.0
    segment_ticks = []
    for segment in plan.segments:
        segment_ticks.append(PassCosts._make(round(work / work_per_tick) + 1 for work in segment.work))

    def count_ticks(instruction: Instruction) -> float:
        index = instruction.segment or 0
        ticks = segment_ticks[index]
        if instruction.op is Op.FORWARD:
            return ticks.forward
        if instruction.op is Op.WEIGHT_GRADS:
            return ticks.weight_grads
        if instruction.op is not Op.BACKWARD:
            return 1
        total = ticks.input_grads
        if not instruction.defers_weight_grads:
            total += ticks.weight_grads
        return total

    return count_ticks


def _add_all_reduce_starts(timeline: list[TimedInstruction]) -> list[TimedInstruction]:
    """Start each stage's all-reduce after its last backward pass, so that it overlaps with the weight gradients."""
    last_backward_end = {}
    for instruction, _, end in timeline:
        if instruction.op is Op.BACKWARD:
            last_backward_end[instruction.stage] = end
    starts = []
    for stage, end in last_backward_end.items():
        starts.append(TimedInstruction(Instruction(Op.START_ALL_REDUCE, stage), end, end))
    return sorted(starts + timeline, key=attrgetter("start"))


def _build_end_of_step(plan: Plan) -> list[Instruction]:
    """Return what follows the passes: finish the all-reduce, sum tied gradients, agree on the gradient norm, update."""
    stages = range(plan.stages)
    # The first segment runs the last backward pass, so the other stages' parts of the norm are waiting for its stage.
    norm_stage = plan.segments[0].stage
    norm_parts = [MessageKey(MessageKind.NORM_PART, stage, norm_stage) for stage in stages]
    norms = [MessageKey(MessageKind.NORM, norm_stage, stage) for stage in stages]
    tied_parts = _list_tied_parts(plan)
    tied_sums = [MessageKey(MessageKind.TIED_SUM, key.target, key.source) for key in tied_parts]

    instructions = []
    if plan.replicas > 1:
        for stage in stages:
            instructions.append(Instruction(Op.WAIT_ALL_REDUCE, stage))
    for stage in sorted({key.source for key in tied_parts}):
        instructions.append(_make_stage_instruction(Op.SEND_TIED_GRADS, stage, [], tied_parts))
    for stage in stages:
        instructions.append(_make_stage_instruction(Op.SUM_TIED_GRADS, stage, tied_parts, tied_sums + norm_parts))
    instructions.append(_make_stage_instruction(Op.SUM_NORMS, norm_stage, norm_parts, norms))
    for stage in stages:
        instructions.append(_make_stage_instruction(Op.STEP, stage, tied_sums + norms, []))
    return instructions


def _list_tied_parts(plan: Plan) -> list[MessageKey]:
    """Return a message from each stage with a copy of tied weights to the stage that sums their gradients."""
    keys = set()
    for tie in plan.ties:
        summing_stage, *other_stages = tie.stages
        for stage in other_stages:
            keys.add(MessageKey(MessageKind.TIED_PART, stage, summing_stage))
    return sorted(keys)


def _make_stage_instruction(op: Op, stage: int, inputs: list[MessageKey], outputs: list[MessageKey]) -> Instruction:
    """Return an instruction with those of `inputs` that go to `stage`, and those of `outputs` that come from it."""
    return Instruction(
        op,
        stage,
        inputs=tuple(key for key in inputs if key.target == stage),
        outputs=tuple(key for key in outputs if key.source == stage),
    )


def make_transfer(producer: Instruction, key: MessageKey, receiver: int) -> tuple[Instruction, Instruction]:
    """Return the send and the receive that take one of an instruction's outputs to the stage `receiver`."""
    send = Instruction(Op.SEND, producer.stage, producer.step, producer.micro, peer=receiver, inputs=(key,))
    receive = Instruction(Op.RECEIVE, receiver, producer.step, producer.micro, peer=producer.stage, outputs=(key,))
    return send, receive


class _ProgramEntry(NamedTuple):
    """An instruction with its place in the global sequence. At equal times, transfers come before other work."""

    time: float
    is_work: bool
    instruction: Instruction


def _add_transfers(timeline: list[TimedInstruction], stages: int) -> tuple[tuple[Instruction, ...], ...]:
    """Return each stage's instructions, with a send and a receive for every message that changes stage.

    Both ends of a transfer are placed at the moment when its message is produced, so receives are posted early. And
    since every stage's list is a part of one global sequence, no cycle of waits can form, even where a send blocks
    until its receive.
    """
    # A message may be consumed in a later round, which counts its step differently, so the step is left out here.
    consuming_stage = {}
    for instruction, _, _ in timeline:
        for key in instruction.inputs:
            consuming_stage[key._replace(step=0)] = instruction.stage

    entries = []
    for instruction, start, end in timeline:
        entries.append(_ProgramEntry(start, is_work=True, instruction=instruction))
        sender = instruction.stage
        for key in instruction.outputs:
            receiver = consuming_stage[key._replace(step=0)]
            if receiver == sender:
                continue
            for transfer in make_transfer(instruction, key, receiver):
                entries.append(_ProgramEntry(end, is_work=False, instruction=transfer))
    entries.sort(key=attrgetter("time", "is_work"))

    by_stage: list[list[Instruction]] = [[] for _ in range(stages)]
    for entry in entries:
        by_stage[entry.instruction.stage].append(entry.instruction)
    return tuple(map(tuple, by_stage))
