"""Every generated program is complete and free of deadlock, and the checker notices one that is not."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raypipe.schedules import SCHEDULES
from raypipe.schedules.build import build_evaluation_program, build_training_program, build_training_timeline
from raypipe.schedules.check import check_program
from raypipe.schedules.plan import PassCosts, Plan, Segment, Tie
from raypipe.schedules.program import Op, ProgramError
from raypipe.schedules.simulate import simulate


def make_chain_plan(placement, schedule, agg):
    """Return a plan of equal segments, in which each sends only to the next."""
    segments = []
    for index, stage in enumerate(placement):
        sources = (index - 1,) if index else ()
        segments.append(Segment(index, index + 1, str(index), stage, sources))
    return Plan(tuple(segments), schedule, agg)


@st.composite
def plans(draw):
    """Draw a plan with any placement, unequal work, activations that skip segments, and tied weights."""
    stages = draw(st.integers(1, 8))
    any_stage = st.integers(0, stages - 1)
    extra_segments = draw(st.lists(any_stage, max_size=8))
    placement = draw(st.permutations([*range(stages), *extra_segments]))

    segments = []
    for index, stage in enumerate(placement):
        sources = set()
        if index > 0:
            sources = {index - 1} | draw(st.sets(st.integers(0, index - 1), max_size=2))
        work = PassCosts._make(draw(st.integers(0, 9)) for _ in PassCosts._fields)
        segments.append(Segment(index, index + 1, "", stage, tuple(sorted(sources)), work, draw(st.booleans())))

    ties = []
    for holders in draw(st.lists(st.sets(any_stage), max_size=2)):
        if len(holders) > 1:
            ties.append(Tie(tuple(sorted(holders)), ("w",)))
    return Plan(
        tuple(segments),
        schedule=draw(st.sampled_from(list(SCHEDULES))),
        agg=draw(st.integers(1, 17)),
        ties=tuple(ties),
        replicas=draw(st.integers(1, 2)),
    )


def count_passes(instructions, op):
    """Return how often `op` runs for each (segment, micro-batch)."""
    return Counter((instruction.segment, instruction.micro) for instruction in instructions if instruction.op is op)


def keep_instructions(program, is_kept):
    return replace(program, stages=tuple(tuple(filter(is_kept, stage)) for stage in program.stages))


@settings(max_examples=300)
@given(plans())
def test_a_training_program_runs_each_pass_once_and_never_deadlocks(plan):
    program = build_training_program(plan)
    check_program(program)
    for stage, instructions in enumerate(program.stages):
        expected = Counter((segment, micro) for segment in plan.segments_on(stage) for micro in range(plan.agg))
        assert count_passes(instructions, Op.FORWARD) == expected
        assert count_passes(instructions, Op.BACKWARD) == expected
        split = count_passes(
            [instruction for instruction in instructions if instruction.defers_weight_grads], Op.BACKWARD
        )
        assert count_passes(instructions, Op.WEIGHT_GRADS) == split

        position = {}
        for index, instruction in enumerate(instructions):
            position[instruction.op, instruction.segment, instruction.micro] = index
        for segment, micro in expected:
            assert position[Op.FORWARD, segment, micro] < position[Op.BACKWARD, segment, micro]
        for segment, micro in split:
            assert position[Op.BACKWARD, segment, micro] < position[Op.WEIGHT_GRADS, segment, micro]
        if plan.replicas > 1:
            last_backward = max(position[Op.BACKWARD, segment, micro] for segment, micro in expected)
            assert last_backward < position[Op.START_ALL_REDUCE, None, None] < position[Op.WAIT_ALL_REDUCE, None, None]

        assert [instruction.op for instruction in instructions].count(Op.STEP) == 1
        assert instructions[-1].op is Op.STEP


@given(plans(), st.integers(0, 16))
def test_a_short_batch_never_deadlocks(plan, last_micro):
    for program in (build_training_program(plan), build_evaluation_program(plan)):
        check_program(keep_instructions(program, lambda instruction: (instruction.micro or 0) <= last_micro))


def list_async_order(depth, agg, steps):
    """Return a segment's (op, step, micro-batch) in order, as "Definitions" in docs/asynchronous.md states it."""
    order = []
    forwards = 0
    backwards = 0
    while backwards < steps * agg:
        if forwards - backwards <= depth and forwards < steps * agg:
            order.append((Op.FORWARD, forwards // agg, forwards % agg))
            forwards += 1
        else:
            order.append((Op.BACKWARD, backwards // agg, backwards % agg))
            backwards += 1
            if backwards % agg == 0:
                order.append((Op.STEP, backwards // agg - 1, None))
    return order


@given(plans(), st.integers(1, 6), st.integers(0, 16))
def test_an_asynchronous_program_keeps_each_segments_order_and_never_deadlocks(plan, steps, last_micro):
    def survives_short_second_step(instruction):
        return instruction.step != 1 or (instruction.micro or 0) <= last_micro

    plan = replace(plan, schedule="async", agg=plan.agg % 5 + 1)
    program = build_training_program(plan).unroll(steps)
    check_program(program)
    check_program(keep_instructions(program, survives_short_second_step))
    for index, segment in enumerate(plan.segments):
        order = []
        for instruction in program.stages[segment.stage]:
            if instruction.segment == index and instruction.op in (Op.FORWARD, Op.BACKWARD, Op.STEP):
                order.append((instruction.op, instruction.step, instruction.micro))
        assert order == list_async_order(len(plan.segments) - 1 - index, plan.agg, steps)


def test_the_checker_catches_a_deadlock_a_mix_up_and_a_lost_message():
    program = build_training_program(make_chain_plan([0, 1], "gpipe", agg=2))
    first, second = program.stages
    receives = [instruction for instruction in second if instruction.op is Op.RECEIVE]
    rest = [instruction for instruction in second if instruction.op is not Op.RECEIVE]
    receiving_first = tuple(sorted(first, key=lambda instruction: instruction.op is not Op.RECEIVE))
    faults = {
        "Deadlock": (receiving_first, second),
        "expects": (first, (receives[1], receives[0], *rest)),
        "without all of": (first, (*rest, *receives)),
        "never consumed": (first[:-1], second),
    }
    for message, stages in faults.items():
        with pytest.raises(ProgramError, match=message):
            check_program(replace(program, stages=stages))


# There are S = 4 stages and M = 8 micro-batches, and F, B and W take one second each for a segment. The idle fraction
# is bubble / (bubble + work). In flight are the segments' micro-batches whose activations the fullest stage holds.
@pytest.mark.parametrize(
    ("schedule", "placement", "idle", "in_flight"),
    [
        # One stage of S works at a time.
        ("seq", [0, 1, 2, 3], 3 / 4, 1),
        # (S - 1) / (M + S - 1), with all M in flight: Huang et al. 2019.
        ("gpipe", [0, 1, 2, 3], 3 / 11, 8),
        # The same bubble with S in flight: Narayanan et al. 2021.
        ("1f1b", [0, 1, 2, 3], 3 / 11, 4),
        # (S - 1) / (2M + S - 1) for two segments a stage: Narayanan et al. 2021. A segment may have
        # 2 * depth + 1 in flight, so stage 0 holds all 8 micro-batches of segment 0, and 7 of segment 4.
        ("interleaved", [0, 1, 2, 3] * 2, 3 / 19, 15),
        # ZB-H1 has a bubble of (S - 1)(F + B - W) = 3 beside 3M = 24 of work, with S in flight: Qi et al. 2024.
        ("zero_bubble", [0, 1, 2, 3], 1 / 9, 4),
        # In ZB-V only the S - 1 = 3 passes that fill the pipeline are idle, beside 48 of work. A stage holds at most
        # 2S = 8 micro-batches of each of its two segments.
        ("zero_bubble", [0, 1, 2, 3, 3, 2, 1, 0], 1 / 17, 16),
    ],
)
def test_the_simulator_gives_the_published_idle_time(schedule, placement, idle, in_flight):
    def seconds(instruction):
        if instruction.op is Op.BACKWARD and not instruction.defers_weight_grads:
            return 2
        return {Op.FORWARD: 1, Op.BACKWARD: 1, Op.WEIGHT_GRADS: 1}.get(instruction.op, 0)

    def memory(instruction):
        if instruction.op is Op.FORWARD:
            return 1, 1
        if instruction.op is Op.WEIGHT_GRADS or (instruction.op is Op.BACKWARD and not instruction.defers_weight_grads):
            return -1, -1
        return 0, 0

    timeline = build_training_timeline(make_chain_plan(placement, schedule, agg=8))
    simulation = simulate([timed.instruction for timed in timeline], stages=4, seconds=seconds, memory=memory)
    assert simulation.idle == pytest.approx([idle] * 4)
    assert max(simulation.peak_bytes) == in_flight
