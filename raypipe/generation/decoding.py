"""One stage's part in generating, with a micro-batch in flight for each segment.

Time goes in beats. Segment s handles tick t at beat t + s, and tick t belongs to lane t mod S. The last segment holds
the searches: its order for a lane reaches the first segment just as that lane's turn comes again, and then travels
with the activations. An order of None closes the lane. Each beat ends with its transfers, in the same sequence on every
stage, so no cycle of waits can form.
"""

import math
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from torch import Tensor

from raypipe.data.rows import Array, ExampleTable
from raypipe.engine.executor import ProgramExecutor
from raypipe.engine.job import Job
from raypipe.generation.search import TokenSearch, search_settings
from raypipe.generation.segment_decoder import DecodeRequest, SegmentDecoder
from raypipe.schedules.plan import Plan
from raypipe.transports.base import Message, PendingTransfer, StageCoroutine, wait_for

Edge = tuple[int, int]
"""From one segment to another."""


def generation_links(plan: Plan) -> set[tuple[int, int]]:
    pairs = {(plan.placement[source], plan.placement[target]) for source, target in _edges(plan)}
    return {(sender, receiver) for sender, receiver in pairs if sender != receiver}


def _edges(plan: Plan) -> list[Edge]:
    onward = [(source, target) for target, segment in enumerate(plan.segments) for source in segment.sources]
    return [*onward, (len(plan.segments) - 1, 0)]


@dataclass
class PipelinedDecoder:
    job: Job
    plan: Plan
    worker: ProgramExecutor
    rows: ExampleTable
    groups: list[Array]
    with_cache: bool

    def __post_init__(self) -> None:
        self._size = len(self.plan.segments)
        self._closed_at: dict[int, int] = {}
        self._lanes: dict[tuple[int, int], SegmentDecoder] = {}
        self._searches: dict[int, tuple[int, TokenSearch]] = {}
        self._model = next(iter(self.worker.passes.values())).model.dispatcher.model
        self._longest = self.job.config.data.max_target_length or int(self.rows.target_counts.max())
        self._last_rows = {int(each[-1]) for each in self.groups}
        self.groups = [part for group in self.groups for part in self._by_room(group)]
        self._unstarted = iter(range(len(self.groups)))
        self._mail: dict[tuple[Edge, int], Message | PendingTransfer] = {}
        """By the sender's tick."""
        self._generated: dict[int, Array] = {}

    def run(self) -> StageCoroutine:
        edges = _edges(self.plan)
        for beat in count(-1):
            for segment in self.worker.passes:
                yield from self._handle(segment, beat - segment)
            for edge in edges:
                self._transfer(edge, beat - edge[0])
            if len(self._closed_at) == self._size and beat >= max(self._closed_at.values()) + self._size:
                break
        yield from self.worker.outbox.finish()
        return self._generated

    def _handle(self, segment: int, tick: int) -> StageCoroutine:
        lane, last, logits = tick % self._size, self._size - 1, None
        if tick > self._closed_at.get(lane, math.inf) or (tick < 0 and segment != last):
            return
        if tick >= 0:
            order, received = yield from self._arrivals(segment, tick)
            if order is None:
                self._closed_at[lane] = tick
                self._lanes.pop((segment, lane), None)
                messages = {target: Message({}) for target in self.plan.targets(segment)}
            else:
                if order.begins is not None:
                    self._lanes[segment, lane] = SegmentDecoder(
                        self.worker.passes[segment], self._prompts(order.begins), self.with_cache
                    )
                messages, logits = self._lanes[segment, lane].advance(order, received)
            for target, (tensors, outlines) in messages.items():
                self._mail[(segment, target), tick] = Message(tensors, (order, outlines))
        if segment == last and tick < self._closed_at.get(lane, math.inf):
            self._mail[(last, 0), tick] = Message({}, (self._next_order(lane, logits), None))

    def _arrivals(self, segment: int, tick: int) -> StageCoroutine:
        order, received = None, {}
        for source in self.plan.segments[segment].sources or [self._size - 1]:
            mail: Any = self._mail.pop(((source, segment), tick if segment else tick - self._size))
            tensors, (order, outlines) = mail if isinstance(mail, Message) else (yield from wait_for(mail))
            received[source] = Message(tensors, outlines)
        return order, received

    def _transfer(self, edge: Edge, tick: int) -> None:
        (sender, receiver), here = (self.plan.segments[each].stage for each in edge), self.worker.stage
        closed_at = self._closed_at.get(tick % self._size, math.inf)
        is_used = 0 <= tick <= closed_at if edge[1] else tick < closed_at
        if is_used and here == sender != receiver:
            message: Any = self._mail.pop((edge, tick))
            self.worker.outbox.send(receiver, message)
        elif is_used and here == receiver != sender:
            self._mail[edge, tick] = self.worker.transport.receive(sender)

    def _next_order(self, lane: int, logits: Tensor | None) -> DecodeRequest | None:
        if logits is not None:
            number, search = self._searches[lane]
            if order := search.advance(logits):
                return order
            self._generated.update(zip(self.groups[number].tolist(), search.result, strict=True))
            self.worker.evaluated += int(self.groups[number][-1]) in self._last_rows
        if (following := next(self._unstarted, None)) is None:
            return None
        prompts = self._prompts(following)
        search = TokenSearch(self._model, prompts, self._settings(max(map(len, prompts))), self.worker.device)
        self._searches[lane] = following, search
        return DecodeRequest(following, search.first_tokens, None)

    def _settings(self, prompt: int) -> Any:
        return search_settings(self._model, self.job.config, self._longest, prompt)

    def _by_room(self, group: Array) -> list[Array]:
        """A prompt that leaves too few positions must not cut the others' answers short."""
        lengths = map(len, self.job.task.prompts(self.rows, group))
        rooms = np.array([self._settings(each).max_new_tokens for each in lengths])
        return [group[rooms == each] for each in np.unique(rooms)]

    def _prompts(self, number: int) -> list[Array]:
        return self.job.task.prompts(self.rows, self.groups[number])
