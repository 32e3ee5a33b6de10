"""What an asynchronous algorithm adds to a forecast: copies of weights, predictions, and repeated forward passes."""

from dataclasses import replace

from raypipe.engine.job import Job
from raypipe.optim.optimizers import OPTIMIZERS
from raypipe.optim.prediction import GROUP_BYTES
from raypipe.schedules.algorithms import ASYNC_ALGORITHMS, Predictor
from raypipe.schedules.build import training_timeline
from raypipe.schedules.merge import TimedInstruction
from raypipe.schedules.plan import Plan
from raypipe.schedules.program import Instruction, Op
from raypipe.schedules.simulate import Simulation

# The time of other work on all weights, in optimizer steps.
_COPY, _GAP, _PREDICTION, _PENALTY, _WATCH = 0.3, 0.3, 1.0, 3.0, 1.1


class Staleness:
    def __init__(self, job: Job, plan: Plan) -> None:
        self.job, self.plan, self.algorithm = job, plan, ASYNC_ALGORITHMS[job.config.alg]
        self.keeps = self.algorithm.keeps_forward_weights(job.config.log_gap)
        self.bundles = job.graph.param_groups(plan.segments)
        self.led = [0] * len(plan.segments)
        """How many trained numbers each segment steps."""
        for users, names in self.bundles.items():
            self.led[users[0]] += sum(job.graph.weights[name].numel for name in names)
        filling = -(-len(plan.segments) // plan.agg)
        self._steady, self._steps = (filling, 2 * filling + 2), 3 * filling + 3

    def instructions(self) -> list[Instruction]:
        """Of enough steps to have some in the middle in which the pipeline is full."""
        one_round = [timed.instruction for timed in training_timeline(self.plan)]
        turns = range(self._steps - min(each.step for each in one_round))
        return [each.shifted(turn) for turn in turns for each in one_round if 0 <= each.step + turn < self._steps]

    def steady(self, simulation: Simulation) -> tuple[Simulation, float]:
        """Those steps alone, and the seconds of one."""
        first, last = self._steady
        ends = {each.step: end for each, _, end in simulation.timeline if each.op is Op.STEP and each.segment == 0}
        origin, seconds, busy = ends[first], ends[last] - ends[first], [0.0] * self.plan.stages
        for each, start, end in simulation.timeline:
            busy[each.stage] += end - start if first < each.step <= last else 0
        timeline = [
            TimedInstruction(each, max(start - origin, 0), min(end - origin, seconds))
            for each, start, end in simulation.timeline
            if origin < end and start < origin + seconds
        ]
        idle = tuple(max(0.0, 1 - each / seconds) for each in busy)
        return replace(simulation, timeline=timeline, seconds=seconds, idle=idle), seconds / (last - first)

    def recomputes(self, instruction: Instruction) -> bool:
        return not self.algorithm.stash and self._of(instruction) > 0 and self.led[instruction.segment or 0] > 0

    def updates(self, instruction: Instruction) -> float:
        """Its work on the weights, as a count of numbers that the optimizer could step in that time."""
        segment, algorithm, ahead = instruction.segment or 0, self.algorithm, self._of(instruction)
        depth, slot, agg = self.plan.depth(segment), instruction.slot(self.plan.agg), self.plan.agg
        steps, is_new = 0.0, algorithm.weights_key(slot, depth, agg) != algorithm.weights_key(slot - 1, depth, agg)
        if instruction.op is Op.STEP:
            copies = algorithm.delayed or (self.keeps and depth > 0)
            steps = 1 + _COPY * copies + _WATCH * (algorithm.penalty and depth > 0)
        elif instruction.op is Op.WEIGHT_GRADS and ahead:
            steps = _GAP * (self.keeps and (is_new or not slot % agg)) + _PENALTY * algorithm.penalty
        elif instruction.op is Op.FORWARD and ahead and algorithm.predictor:
            steps = (_PREDICTION + ahead) * is_new
        return steps * self.led[segment]

    def extra_bytes(self, stage: int) -> int:
        """Beyond one set of weights, one of gradients, and the optimizer's state."""
        algorithm, agg, optimizer = self.algorithm, self.plan.agg, self.job.config.optimizer
        held = scratch = hole = 0
        for users, names in self.bundles.items():
            if self.plan.segments[users[0]].stage != stage:
                continue
            depth, weights = self.plan.depth(users[0]), [self.job.graph.weights[name] for name in names]
            penalized = algorithm.penalty and depth > 0
            copies = algorithm.max_weight_copies(depth, agg, kept=self.keeps or len(users) > 1) + penalized
            if users[1:]:  # the last use runs about half as many slots ahead of the first as it is segments away
                lead = (users[-1] - users[0] + 1) // 2
                copies += (
                    lead + (agg > 1) if penalized or algorithm.predictor is Predictor.AGGREGATE else -(-lead // agg)
                )
            else:
                copies += penalized and agg > 1
            held += copies * sum(each.numel * each.dtype.itemsize for each in weights)
            largest = max(weights, key=lambda each: each.numel)
            if algorithm.predictor and depth:
                state = OPTIMIZERS[optimizer.name].state_size(optimizer, largest.shape) / max(largest.numel, 1)
                group = min(max(4 * largest.numel, GROUP_BYTES), 4 * sum(each.numel for each in weights))
                scratch = max(scratch, round(group * (1 + state)))
            scratch = max(scratch, 8 * largest.numel * penalized)
            if self.job.config.device == "cpu":  # versions and gradients come and go, and leave holes in the heap
                hole = max(hole, 4 * largest.numel)
        return held + scratch + hole

    def _of(self, instruction: Instruction) -> int:
        depth = self.plan.depth(instruction.segment or 0)
        return self.algorithm.staleness(instruction.slot(self.plan.agg), depth, self.plan.agg)
