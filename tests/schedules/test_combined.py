"""The program of trials that share a pipeline is complete and free of deadlock, and keeps each trial's own order."""

from collections import Counter, defaultdict
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raypipe.schedules.check import ProgramChecker, check_program
from raypipe.schedules.combined import CombinedSchedule, SegmentLimit, SegmentLoad, TrialPlan, TrialStep
from raypipe.schedules.program import Op, Program, ProgramError
from raypipe.schedules.simulate import simulate
from tests.schedules.test_programs import make_chain_plan, plans


class Turns:
    """Gives the listed steps of each trial in turn. A trial joins once the program has `joins_at` steps, or is idle."""

    def __init__(self, steps_by_trial, joins_at=None):
        self.left = {trial: list(steps) for trial, steps in steps_by_trial.items()}
        self.joins_at = joins_at or dict.fromkeys(steps_by_trial, 0)
        self.steps = []

    def __call__(self, index, waiting):
        assert index == len(self.steps)
        for trial, steps in self.left.items():
            if steps and trial not in waiting and (index >= self.joins_at[trial] or not waiting):
                self.left[trial] = self.left.pop(trial)
                self.steps.append(steps.pop(0))
                return self.steps[-1]
        return None


def write_all(schedule, seconds):
    program = []
    while part := schedule.write_part(seconds):
        program += part
    return program


def by_stage(program, stages):
    return tuple(tuple(item for item in program if item.stage == stage) for stage in range(stages))


@st.composite
def shared_pipelines(draw):
    layout = draw(plans())
    amounts = st.integers(0, 5)
    steps_by_trial = {}
    for trial in range(draw(st.integers(1, 4))):
        plan = replace(layout, agg=draw(st.integers(1, 4)), ties=layout.ties if draw(st.booleans()) else ())
        loads = tuple(SegmentLoad(draw(amounts), draw(amounts), draw(amounts)) for _ in plan.segments)
        trial_plan = TrialPlan(plan, loads, (draw(amounts),) * plan.stages, typical_tokens=1)
        all_sizes = st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=plan.agg), min_size=1, max_size=3)
        steps_by_trial[trial] = [TrialStep(trial, trial_plan, sizes) for sizes in draw(all_sizes)]
    limits = [SegmentLimit(draw(st.integers(1, 5)), draw(st.integers(0, 30))) for _ in layout.segments]
    return layout, limits, Turns(steps_by_trial, {trial: draw(st.integers(0, 4)) for trial in steps_by_trial})


@settings(max_examples=60)
@given(shared_pipelines(), st.sampled_from([0.5, 7, 1000]))
def test_every_step_runs_whole_after_the_update_before_it_and_within_the_limits(pipeline, part_seconds):
    layout, limits, turns = pipeline
    program = write_all(CombinedSchedule(layout.placement, limits, turns), part_seconds)
    assert not any(turns.left.values())
    check_program(Program(by_stage(program, layout.stages), micro_batches_per_round=1))

    for index, step in enumerate(turns.steps):
        work = [item for item in program if item.step == index and item.peer is None]
        expected = [item for item in step.plan.instructions if (item.micro or 0) < len(step.sizes)]
        assert Counter(work) == Counter(item.shifted(index) for item in expected)

    for instructions in by_stage(program, layout.stages):
        order_by_trial = defaultdict(list)
        micros = defaultdict(list)
        held = defaultdict(list)
        for item in instructions:
            step = turns.steps[item.step]
            if item.peer is None:
                order_by_trial[step.trial].append((item.step, item.op is Op.STEP))
            if item.op in (Op.FORWARD, Op.BACKWARD):
                micros[item.op, item.segment, item.step].append(item.micro)
            if item.op is Op.BACKWARD:
                held[item.segment].remove(step.compute_held_bytes(item))
            if item.op is Op.FORWARD:
                sizes, limit = held[item.segment], limits[item.segment]
                sizes.append(step.compute_held_bytes(item))
                assert len(sizes) == 1 or (len(sizes) <= limit.micro_batches and sum(sizes) <= limit.max_bytes)
        assert all(order == sorted(order) for order in [*order_by_trial.values(), *micros.values()])


def simulate_idle(stages, agg, trials, steps=40):
    plan = TrialPlan(make_chain_plan(range(stages), "1f1b", agg), (SegmentLoad(1, 2, 1),) * stages, (0,) * stages, 1)
    turns = Turns({trial: [TrialStep(trial, plan, [1] * agg)] * steps for trial in range(trials)})
    limits = [SegmentLimit(stages - stage, 100) for stage in range(stages)]
    program = write_all(CombinedSchedule(range(stages), limits, turns), 10)
    work = [item for item in program if item.peer is None]
    return max(simulate(work, stages, lambda item: turns.steps[item.step].compute_seconds(item)).idle)


@pytest.mark.parametrize(("stages", "agg", "trials"), [(2, 2, 2), (4, 2, 3), (8, 1, 9)])
def test_enough_trials_leave_only_the_first_fill_and_the_last_drain(stages, agg, trials):
    # 1F1B has a bubble of stages - 1 micro-batches for each flush (Narayanan et al. 2021).
    assert simulate_idle(stages, agg, trials=1) == pytest.approx((stages - 1) / (agg + stages - 1))
    assert simulate_idle(stages, agg, trials) == pytest.approx((stages - 1) / (40 * trials * agg + stages - 1))


def test_the_checker_follows_messages_from_part_to_part():
    plan = TrialPlan(make_chain_plan([0, 1], "1f1b", 2), (SegmentLoad(1, 2, 1),) * 2, (0, 0), 1)
    turns = Turns({trial: [TrialStep(trial, plan, [1, 1])] for trial in range(2)})
    schedule = CombinedSchedule([0, 1], [SegmentLimit(3, 100)] * 2, turns)
    first, second = (by_stage(schedule.write_part(2), 2) for _ in range(2))
    with pytest.raises(ProgramError, match="without all of"):
        ProgramChecker(2).check_part(second)
    checker = ProgramChecker(2)
    checker.check_part(first)
    with pytest.raises(ProgramError, match="never consumed"):
        checker.check_end()
    checker.check_part(second)
