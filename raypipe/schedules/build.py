"""From a plan to its training and evaluation programs."""

from dataclasses import replace

from raypipe.plan import Plan
from raypipe.program import Content, Instruction, Op, Parcel, Program
from raypipe.schedules import SCHEDULES, one_f_one_b
from raypipe.schedules.base import Order
from raypipe.schedules.communication import add_communication
from raypipe.schedules.merge import merge

# The pipeline drains after this many micro-batches of evaluation, which costs about (stages - 1) / 64 of its time.
EVALUATION_SLOTS = 64


def training_program(plan: Plan) -> Program:
    """One synchronous step."""
    order = SCHEDULES[plan.schedule].order
    lanes = [_lane(plan, index, order(plan, index)) for index in range(len(plan.segments))]
    timeline = merge(lanes, plan, closing=_closing(plan))
    return Program(add_communication(timeline, plan.stages), slots=plan.agg)


def evaluation_program(plan: Plan) -> Program:
    """One round of forward passes, with no more in flight than 1F1B has."""
    plan = replace(plan, agg=EVALUATION_SLOTS)
    lanes = []
    for index in range(len(plan.segments)):
        order: Order = [(op if op is Op.FORWARD else Op.RELEASE, micro) for op, micro in one_f_one_b.order(plan, index)]
        lanes.append(_lane(plan, index, order))
    return Program(add_communication(merge(lanes, plan, closing=[]), plan.stages), slots=plan.agg)


def _lane(plan: Plan, index: int, order: Order) -> list[Instruction]:
    """One segment's passes, each with the parcels that it takes and gives."""
    segment = plan.segments[index]
    before, after = list(segment.sources), plan.targets(index)
    lane = []
    for op, micro in order:
        senders, receivers = (before, after) if op is Op.FORWARD else (after, before)
        content = Content.ACTIVATIONS if op is Op.FORWARD else Content.GRADIENTS
        takes = tuple(Parcel(content, other, index, micro=micro) for other in senders)
        gives = tuple(Parcel(content, index, other, micro=micro) for other in receivers)
        lane.append(Instruction(op, segment.stage, micro=micro, segment=index, takes=takes, gives=gives))
    return lane


def _closing(plan: Plan) -> list[Instruction]:
    """The end of a step: sum tied gradients, agree on the gradient norm, update."""
    stages = range(plan.stages)
    hub = plan.segments[0].stage  # it runs the last backward pass, so the others' shares are waiting for it
    pairs = sorted({(holder, tie.stages[0]) for tie in plan.ties for holder in tie.stages[1:]})
    offers = [Parcel(Content.TIED_PART, holder, owner) for holder, owner in pairs]
    sums = [Parcel(Content.TIED_SUM, owner, holder) for holder, owner in pairs]
    shares = [Parcel(Content.NORM_PART, stage, hub) for stage in stages]
    totals = [Parcel(Content.NORM, hub, stage) for stage in stages]

    def at(op: Op, stage: int, takes: list[Parcel], gives: list[Parcel]) -> Instruction:
        return Instruction(
            op,
            stage,
            takes=tuple(parcel for parcel in takes if parcel.target == stage),
            gives=tuple(parcel for parcel in gives if parcel.source == stage),
        )

    return [
        *(at(Op.OFFER, stage, [], offers) for stage in sorted({holder for holder, _ in pairs})),
        *(at(Op.REDUCE, stage, offers, sums + shares) for stage in stages),
        at(Op.TOTAL, hub, shares, totals),
        *(at(Op.STEP, stage, sums + totals, []) for stage in stages),
    ]
