"""From a plan to its training and evaluation programs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

from raypipe.schedules import SCHEDULES, asynchronous
from raypipe.schedules.algorithms import ASYNC_SCHEDULE
from raypipe.schedules.base import Schedule
from raypipe.schedules.communication import add_communication
from raypipe.schedules.merge import TimedInstruction, merge
from raypipe.schedules.plan import Plan
from raypipe.schedules.program import Instruction, MessageKey, MessageKind, Op, Program

# The pipeline drains after this many micro-batches of evaluation, which costs about (stages - 1) / 64 of its time.
EVALUATION_SLOTS = 64
_TICKS = 1 << 20  # in a micro-batch's work. Whole ticks add up exactly, so equal passes end at equal times.


def training_program(plan: Plan) -> Program:
    """One round."""
    return Program(add_communication(training_timeline(plan), plan.stages), slots=plan.agg)


def training_timeline(plan: Plan) -> list[TimedInstruction]:
    """That round without its transfers, in an order in which one thread could run it."""
    if plan.schedule == ASYNC_SCHEDULE:
        return _unflushed(plan)
    timeline = _passes(plan, SCHEDULES[plan.schedule], Op.BACKWARD, split_last=plan.replicas > 1)
    if plan.replicas > 1:
        timeline = _sharing(timeline)
    end = max(timed.end for timed in timeline)
    return timeline + [TimedInstruction(each, end + tick, end + tick + 1) for tick, each in enumerate(_closing(plan))]


def evaluation_program(plan: Plan) -> Program:
    """One round of forward passes, with no more in flight than 1F1B has."""
    plan = replace(plan, agg=EVALUATION_SLOTS)
    timeline = _passes(plan, SCHEDULES["1f1b"], Op.RELEASE, split_last=False)
    return Program(add_communication(timeline, plan.stages), slots=plan.agg)


def _passes(plan: Plan, schedule: Schedule, back: Op, split_last: bool) -> list[TimedInstruction]:
    instructions: list[Instruction] = []
    before: list[tuple[int, int]] = []
    for index in range(len(plan.segments)):
        orders, slots = schedule.orders(plan, index), range(plan.agg)
        split = {micro for order in orders for op, micro in order if op is Op.WEIGHT_GRADS}
        split |= {slots[-1]} if split_last else set()
        lanes = [[(op, micro) for micro in slots] for op in (Op.FORWARD, Op.BACKWARD)]
        lanes.append([(Op.WEIGHT_GRADS, micro) for micro in sorted(split)])
        trips = [[(Op.FORWARD, i), (Op.BACKWARD, i), *[(Op.WEIGHT_GRADS, i)] * (i in split)] for i in slots]
        position = {each: len(instructions) + at for at, each in enumerate(each for lane in lanes for each in lane)}
        make = partial(_pass, plan, index, plan.targets(index))
        instructions += [make(back if op is Op.BACKWARD else op, micro, micro in split) for op, micro in position]
        before += [(position[a], position[b]) for order in (*orders, *lanes, *trips) for a, b in pairwise(order)]
    stages = plan.stages
    return merge(instructions, before, _ticks(plan), lambda each: schedule.rank(each, stages))


def _unflushed(plan: Plan) -> list[TimedInstruction]:
    timeline, ticks, clocks = list[TimedInstruction](), _ticks(plan), [0.0] * plan.stages
    targets = [plan.targets(index) for index in range(len(plan.segments))]
    for beat in asynchronous.beats(plan):
        clocks = [max(clocks)] * plan.stages
        for op, index, slot in beat:
            (step, micro), stage = divmod(slot, plan.agg), plan.segments[index].stage
            if op in (Op.FORWARD, Op.BACKWARD, Op.WEIGHT_GRADS):
                instruction = _pass(plan, index, targets[index], op, micro, split=True).shifted(step)
            else:
                instruction = Instruction(op, stage, step, segment=index)
            timeline.append(TimedInstruction(instruction, clocks[stage], clocks[stage] + ticks(instruction)))
            clocks[stage] = timeline[-1].end
    return sorted(timeline, key=lambda timed: timed.start)


def _pass(plan: Plan, index: int, targets: list[int], op: Op, micro: int, split: bool) -> Instruction:
    """One pass, with the parcels that it takes and gives."""
    segment = plan.segments[index]
    if op is Op.WEIGHT_GRADS:
        return Instruction(op, segment.stage, 0, micro, index)
    senders, receivers = (segment.sources, targets) if op is Op.FORWARD else (targets, segment.sources)
    content = MessageKind.ACTIVATIONS if op is Op.FORWARD else MessageKind.GRADIENTS
    takes = tuple(MessageKey(content, other, index, 0, micro) for other in senders)
    gives = tuple(MessageKey(content, index, other, 0, micro) for other in receivers)
    return Instruction(op, segment.stage, 0, micro, index, None, takes, gives, split)


def _ticks(plan: Plan) -> Callable[[Instruction], float]:
    tick = sum(sum(segment.work) for segment in plan.segments) / _TICKS or 1.0
    work = [[round(part / tick) + 1 for part in segment.work] for segment in plan.segments]

    def ticks(instruction: Instruction) -> float:
        index = instruction.segment or 0
        forward, inputs, weights = work[index]
        if instruction.op is Op.BACKWARD:
            return inputs + (0 if instruction.split else weights) + (forward if plan.segments[index].recompute else 0)
        return {Op.FORWARD: forward, Op.WEIGHT_GRADS: weights}.get(instruction.op, 1)

    return ticks


def _sharing(timeline: list[TimedInstruction]) -> list[TimedInstruction]:
    """Start each stage's sums over the replicas after its last backward pass, so they run behind its weight passes."""
    last = {timed.instruction.stage: timed for timed in timeline if timed.instruction.op is Op.BACKWARD}
    shares = [
        TimedInstruction(Instruction(Op.START_ALL_REDUCE, stage), timed.end, timed.end) for stage, timed in last.items()
    ]
    return sorted(shares + timeline, key=lambda timed: timed.start)


def _closing(plan: Plan) -> list[Instruction]:
    """The end of a step: sum tied gradients, agree on the gradient norm, update."""
    stages = range(plan.stages)
    hub = plan.segments[0].stage  # it runs the last backward pass, so the others' shares are waiting for it
    pairs = sorted({(holder, tie.stages[0]) for tie in plan.ties for holder in tie.stages[1:]})
    offers = [MessageKey(MessageKind.TIED_PART, holder, owner) for holder, owner in pairs]
    sums = [MessageKey(MessageKind.TIED_SUM, owner, holder) for holder, owner in pairs]
    shares = [MessageKey(MessageKind.NORM_PART, stage, hub) for stage in stages]
    totals = [MessageKey(MessageKind.NORM, hub, stage) for stage in stages]

    def at(op: Op, stage: int, takes: list[MessageKey], gives: list[MessageKey]) -> Instruction:
        return Instruction(
            op,
            stage,
            inputs=tuple(parcel for parcel in takes if parcel.target == stage),
            outputs=tuple(parcel for parcel in gives if parcel.source == stage),
        )

    return [
        *(at(Op.WAIT_ALL_REDUCE, stage, [], []) for stage in stages if plan.replicas > 1),
        *(at(Op.SEND_TIED_GRADS, stage, [], offers) for stage in sorted({holder for holder, _ in pairs})),
        *(at(Op.SUM_TIED_GRADS, stage, offers, sums + shares) for stage in stages),
        at(Op.SUM_NORMS, hub, shares, totals),
        *(at(Op.STEP, stage, sums + totals, []) for stage in stages),
    ]
