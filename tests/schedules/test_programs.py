"""Every generated program is complete and free of deadlock, and the checker notices one that is not."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raypipe.schedules import SCHEDULES
from raypipe.schedules.build import evaluation_program, training_program, training_timeline
from raypipe.schedules.check import ProgramError, check_program
from raypipe.schedules.plan import PassCosts, Plan, Segment, Tie
from raypipe.schedules.program import Op
from raypipe.schedules.simulate import simulate


def chain(placement, schedule, agg):
    segments = (Segment(i, i + 1, str(i), stage, (i - 1,) if i else ()) for i, stage in enumerate(placement))
    return Plan(tuple(segments), schedule, agg)


@st.composite
def plans(draw):
    """Any placement, with unequal work, values that skip segments, and tied weights."""
    stages = draw(st.integers(1, 8))
    placement = draw(st.permutations([*range(stages), *draw(st.lists(st.integers(0, stages - 1), max_size=8))]))
    segments = []
    for index, stage in enumerate(placement):
        sources = {index - 1, *draw(st.sets(st.integers(0, index - 1), max_size=2))} if index else set()
        work = PassCosts(*(draw(st.integers(0, 9)) for _ in range(3)))
        segments.append(Segment(index, index + 1, "", stage, tuple(sorted(sources)), work, draw(st.booleans())))
    holders = draw(st.lists(st.sets(st.integers(0, stages - 1)), max_size=2))
    ties = tuple(Tie(tuple(sorted(each)), ("w",)) for each in holders if len(each) > 1)
    return Plan(
        tuple(segments), draw(st.sampled_from(list(SCHEDULES))), draw(st.integers(1, 17)), ties, draw(st.integers(1, 2))
    )


@settings(max_examples=300)
@given(plans())
def test_a_training_program_runs_each_pass_once_and_never_deadlocks(plan):
    program = training_program(plan)
    check_program(program)
    for stage, instructions in enumerate(program.stages):
        wanted = Counter((segment, micro) for segment in plan.segments_on(stage) for micro in range(plan.agg))
        for op in (Op.FORWARD, Op.BACKWARD):
            assert Counter((each.segment, each.micro) for each in instructions if each.op is op) == wanted
        last = {(each.op, each.segment, each.micro): at for at, each in enumerate(instructions)}
        split = [(each.segment, each.micro) for each in instructions if each.op is Op.BACKWARD and each.split]
        assert Counter(split) == Counter(
            (each.segment, each.micro) for each in instructions if each.op is Op.WEIGHT_GRADS
        )
        assert all(last[Op.FORWARD, *trip] < last[Op.BACKWARD, *trip] for trip in wanted)
        assert all(last[Op.BACKWARD, *trip] < last[Op.WEIGHT_GRADS, *trip] for trip in split)
        if plan.replicas > 1:
            assert (
                max(last[Op.BACKWARD, *trip] for trip in wanted)
                < last[Op.START_ALL_REDUCE, None, None]
                < last[Op.WAIT_ALL_REDUCE, None, None]
            )
        assert [each.op for each in instructions].count(Op.STEP) == 1
        assert instructions[-1].op is Op.STEP


@given(plans(), st.integers(0, 16))
def test_a_short_batch_never_deadlocks(plan, filled):
    for program in (training_program(plan), evaluation_program(plan)):
        kept = tuple(tuple(each for each in stage if (each.micro or 0) <= filled) for stage in program.stages)
        check_program(replace(program, stages=kept))


@given(plans(), st.integers(1, 6), st.integers(0, 16))
def test_an_unflushed_program_keeps_each_segments_order_and_never_deadlocks(plan, steps, filled):
    plan = replace(plan, schedule="async", agg=plan.agg % 5 + 1)
    program = training_program(plan).unrolled(steps)
    check_program(program)
    short = (tuple(x for x in stage if x.step != 1 or (x.micro or 0) <= filled) for stage in program.stages)
    check_program(replace(program, stages=tuple(short)))
    for index, segment in enumerate(plan.segments):
        forwards, backwards, expected = 0, 0, []
        while backwards < steps * plan.agg:
            if forwards - backwards <= len(plan.segments) - 1 - index and forwards < steps * plan.agg:
                expected.append((Op.FORWARD, *divmod(forwards, plan.agg)))
                forwards += 1
            else:
                expected.append((Op.BACKWARD, *divmod(backwards, plan.agg)))
                backwards += 1
                expected += [(Op.STEP, backwards // plan.agg - 1, None)] * (backwards % plan.agg == 0)
        own = (x for x in program.stages[segment.stage] if x.segment == index)
        assert [(x.op, x.step, x.micro) for x in own if x.op in (Op.FORWARD, Op.BACKWARD, Op.STEP)] == expected


def test_the_checker_catches_a_deadlock_a_mix_up_and_a_lost_parcel():
    program = training_program(chain([0, 1], "gpipe", 2))
    first, second = program.stages
    receives = [each for each in second if each.op is Op.RECEIVE]
    rest = [each for each in second if each.op is not Op.RECEIVE]
    faults = {
        "Deadlock": (tuple(sorted(first, key=lambda each: each.op is not Op.RECEIVE)), second),
        "expects": (first, (receives[1], receives[0], *rest)),
        "without all of": (first, (*rest, *receives)),
        "never taken": (first[:-1], second),
    }
    for message, stages in faults.items():
        with pytest.raises(ProgramError, match=message):
            check_program(replace(program, stages=stages))


@pytest.mark.parametrize(
    ("schedule", "placement", "idle", "in_flight"),
    [
        ("seq", [0, 1, 2, 3], 3 / 4, 1),
        ("gpipe", [0, 1, 2, 3], 3 / 11, 8),
        ("1f1b", [0, 1, 2, 3], 3 / 11, 4),
        ("interleaved", [0, 1, 2, 3] * 2, 3 / 19, 15),
        ("zero_bubble", [0, 1, 2, 3], 1 / 9, 4),
        ("zero_bubble", [0, 1, 2, 3, 3, 2, 1, 0], 1 / 17, 16),
    ],
)
def test_the_simulator_gives_the_published_idle_time(schedule, placement, idle, in_flight):
    def seconds(each):
        return {Op.FORWARD: 1, Op.BACKWARD: 2 - each.split, Op.WEIGHT_GRADS: 1}.get(each.op, 0)

    def memory(each):
        change = {Op.FORWARD: 1, Op.BACKWARD: each.split - 1, Op.WEIGHT_GRADS: -1}.get(each.op, 0)
        return change, change

    instructions = [timed.instruction for timed in training_timeline(chain(placement, schedule, 8))]
    simulation = simulate(instructions, 4, seconds, memory=memory)
    assert simulation.idle == pytest.approx([idle] * 4)
    assert max(simulation.peak_bytes) == in_flight
