"""Every generated program is complete and free of deadlock, and the checker notices one that is not."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe.plan import Plan, Segment, Tie
from raypipe.program import Op
from raypipe.schedules import SCHEDULES
from raypipe.schedules.build import evaluation_program, training_program
from raypipe.schedules.check import ProgramError, check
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
        segments.append(Segment(index, index + 1, "", stage, tuple(sorted(sources)), draw(st.integers(0, 9))))
    holders = draw(st.lists(st.sets(st.integers(0, stages - 1)), max_size=2))
    ties = tuple(Tie(tuple(sorted(each)), ("w",)) for each in holders if len(each) > 1)
    return Plan(tuple(segments), draw(st.sampled_from(list(SCHEDULES))), draw(st.integers(1, 17)), ties)


@given(plans())
def test_a_training_program_runs_each_pass_once_and_never_deadlocks(plan):
    program = training_program(plan)
    check(program)
    for stage, instructions in enumerate(program.stages):
        wanted = Counter((segment, micro) for segment in plan.segments_on(stage) for micro in range(plan.agg))
        for op in (Op.FORWARD, Op.BACKWARD):
            assert Counter((each.segment, each.micro) for each in instructions if each.op is op) == wanted
        assert [each.op for each in instructions].count(Op.STEP) == 1
        assert instructions[-1].op is Op.STEP


@given(plans(), st.integers(0, 16))
def test_a_short_batch_never_deadlocks(plan, filled):
    for program in (training_program(plan), evaluation_program(plan)):
        kept = tuple(tuple(each for each in stage if (each.micro or 0) <= filled) for stage in program.stages)
        check(replace(program, stages=kept))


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
            check(replace(program, stages=stages))


@pytest.mark.parametrize(
    ("schedule", "idle", "in_flight"), [("seq", 3 / 4, 1), ("gpipe", 3 / 11, 8), ("1f1b", 3 / 11, 4)]
)
def test_the_simulator_gives_the_published_idle_time_and_memory(schedule, idle, in_flight):
    program = training_program(chain(range(4), schedule, 8))
    simulation = simulate(program, lambda each: {Op.FORWARD: 1, Op.BACKWARD: 2}.get(each.op, 0), [1] * 4)
    assert simulation.idle == pytest.approx([idle] * 4)
    assert max(simulation.peak_activations) == in_flight
