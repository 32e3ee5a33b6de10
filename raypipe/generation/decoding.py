"""One stage's part in generating text.

A token can't be started before the previous one has left the last segment. To keep all S segments busy, S micro-batches
are decoded at once, each in a stream of its own. Pass p computes one token for stream p mod S, and segment s runs that
pass in clock cycle p + s. With three segments, and so three streams A, B and C:

    cycle        0    1    2    3    4    5
    segment 0    A0   B1   C2   A3   B4   C5
    segment 1         A0   B1   C2   A3   B4
    segment 2              A0   B1   C2   A3

The last segment holds the searches. It turns the logits of A0 into a `DecodeRequest` with the next tokens, and sends it
back to segment 0, where it arrives just in time for A3. From there the request travels along with the activations. When
a micro-batch is finished, its stream starts the next one. When none is left, a request of None closes the stream.

Passes -S to -1 exist only in the last segment. They compute nothing, and send the first request of each stream.

Cycles only fix the order of the work: no stage waits for anything but its messages. Each cycle ends with its transfers,
in the same order on every stage, so the stages can't deadlock.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from raypipe.data.examples import Array, ExampleTable
from raypipe.engine.executor import ProgramExecutor
from raypipe.engine.job import Job
from raypipe.generation.image_prompts import PromptLoader
from raypipe.generation.sampling import RowSampler
from raypipe.generation.search import TokenSearch, build_generation_config, find_default_new_tokens
from raypipe.generation.segment_decoder import DecodeRequest, SegmentDecoder
from raypipe.ops.randomness import derive_seed
from raypipe.schedules.plan import Plan
from raypipe.tasks.builtin.image_text_to_text import ImageTextTask
from raypipe.transports.base import Message, PendingTransfer, StageCoroutine, wait_for


class _SegmentLink(NamedTuple):
    """A route for messages from one segment to another."""

    source: int
    target: int


class PipelinedDecoder:
    """Generates from the prompts of `examples`. Every stage of a replica runs one of these at the same time.

    `groups` holds the row indices of each micro-batch. Without `use_cache`, every pass reads the whole sequence again.
    `seed` is for sampling.
    """

    def __init__(
        self,
        job: Job,
        plan: Plan,
        executor: ProgramExecutor,
        examples: ExampleTable,
        groups: list[Array],
        use_cache: bool,
        seed: int,
    ) -> None:
        self._job = job
        self._plan = plan
        self._executor = executor
        self._examples = examples
        self._with_cache = use_cache
        self._seed = seed
        self._stream_count = len(plan.segments)
        self._last_segment = len(plan.segments) - 1
        self._model = next(iter(executor.runners.values())).segment_model.dispatcher.model
        self._max_target_length = find_default_new_tokens(job.config, examples)

        self._micro_batches: list[Array] = []
        for group in groups:
            self._micro_batches.extend(self._split_by_max_new_tokens(group))
        self._unstarted = iter(range(len(self._micro_batches)))
        self._last_rows = {int(group[-1]) for group in groups}
        """The last row of each group. The progress bar counts groups, however they were split."""

        self._decoders: dict[tuple[int, int], SegmentDecoder] = {}
        """The decoder of each (segment, stream)."""
        self._searches: dict[int, tuple[int, TokenSearch]] = {}
        """The index of each stream's micro-batch, and its search. Only the last segment's stage has any."""
        self._closing_passes: dict[int, int] = {}
        """For each closed stream, the pass that carried its request of None."""
        self._messages: dict[tuple[_SegmentLink, int], Message | PendingTransfer] = {}
        """The messages that wait to be sent or used, by their link and the pass that produced them."""
        self._generated: dict[int, Array] = {}

    def run(self) -> StageCoroutine:
        """Generate for all micro-batches, and return the new tokens by row index. Only the last segment has any."""
        links = _find_segment_links(self._plan)
        for cycle in itertools.count(-1):
            for segment in self._executor.runners:
                yield from self._run_pass(segment, cycle - segment)
            for link in links:
                self._start_transfer(link, cycle - link.source)
            all_closed = len(self._closing_passes) == self._stream_count
            if all_closed and cycle >= max(self._closing_passes.values()) + self._stream_count:
                break
        yield from self._executor.outbox.finish()
        return self._generated

    def _run_pass(self, segment: int, pass_index: int) -> StageCoroutine:
        """Run one pass through one segment. In the last segment, also issue the stream's next request."""
        if pass_index > self._closing_pass(pass_index):
            return
        logits = None
        if pass_index >= 0:
            request, received = yield from self._receive(segment, pass_index)
            logits = self._decode(segment, pass_index, request, received)
        if segment == self._last_segment and pass_index < self._closing_pass(pass_index):
            next_request = self._make_next_request(pass_index % self._stream_count, logits)
            self._messages[_SegmentLink(segment, 0), pass_index] = Message({}, (next_request, None))

    def _receive(self, segment: int, pass_index: int) -> StageCoroutine:
        """Return the request of a pass, and the activations for it by the segment that sent them."""
        sources = self._plan.segments[segment].sources
        sent_in_pass = pass_index
        if segment == 0:  # its request comes from the stream's previous pass
            sources = (self._last_segment,)
            sent_in_pass = pass_index - self._stream_count

        request = None
        received = {}
        for source in sources:
            message: Any = self._messages.pop((_SegmentLink(source, segment), sent_in_pass))
            if not isinstance(message, Message):
                message = yield from wait_for(message)
            request, specs = message.metadata
            received[source] = Message(message.tensors, specs)
        return request, received

    def _decode(
        self, segment: int, pass_index: int, request: DecodeRequest | None, received: dict[int, Message]
    ) -> Tensor | None:
        """Carry out a request in one segment, and pass it on. Return the logits, if this is the last segment."""
        stream = pass_index % self._stream_count
        logits = None
        if request is None:
            self._closing_passes[stream] = pass_index
            self._decoders.pop((segment, stream), None)
            messages = {target: Message({}) for target in self._plan.targets(segment)}
        else:
            if request.new_micro_batch is not None:
                runner = self._executor.runners[segment]
                prompts = self._get_prompts(request.new_micro_batch)
                image_loader = self._make_image_loader(segment, request.new_micro_batch)
                self._decoders[segment, stream] = SegmentDecoder(runner, prompts, self._with_cache, image_loader)
            messages, logits = self._decoders[segment, stream].advance(request, received)
        for target, (tensors, specs) in messages.items():
            self._messages[_SegmentLink(segment, target), pass_index] = Message(tensors, (request, specs))
        return logits

    def _start_transfer(self, link: _SegmentLink, pass_index: int) -> None:
        """Start to send or receive the message of a pass, if there is one and it goes from one stage to another."""
        sender = self._plan.segments[link.source].stage
        receiver = self._plan.segments[link.target].stage
        if link.target == 0:  # a request, which every pass sends but the one that closes its stream
            has_message = pass_index < self._closing_pass(pass_index)
        else:
            has_message = 0 <= pass_index <= self._closing_pass(pass_index)
        if not has_message or sender == receiver:
            return
        if self._executor.stage == sender:
            message: Any = self._messages.pop((link, pass_index))
            self._executor.outbox.send(receiver, message)
        elif self._executor.stage == receiver:
            self._messages[link, pass_index] = self._executor.transport.receive(sender)

    def _make_next_request(self, stream: int, logits: Tensor | None) -> DecodeRequest | None:
        """Continue the stream's search with `logits`, or start its next micro-batch. Return None if none is left."""
        if logits is not None:
            index, search = self._searches[stream]
            request = search.advance(logits)
            if request is not None:
                return request
            example_indices = self._micro_batches[index].tolist()
            self._generated.update(zip(example_indices, search.new_tokens, strict=True))
            if example_indices[-1] in self._last_rows:
                self._executor.evaluated_micro_batches += 1

        next_index = next(self._unstarted, None)
        if next_index is None:
            return None
        prompts = self._get_prompts(next_index)
        generation_config = self._build_generation_config(max(map(len, prompts)))
        search = TokenSearch(
            self._model, prompts, generation_config, self._make_sampler(next_index), self._executor.device
        )
        self._searches[stream] = (next_index, search)
        return DecodeRequest(new_micro_batch=next_index, tokens=search.start_tokens, parent_beams=None)

    def _make_sampler(self, micro_batch_index: int) -> RowSampler | None:
        """Return what draws a micro-batch's tokens, if they are sampled. A row's seed follows from its number."""
        config = self._job.config
        if not config.generate or not config.generate.do_sample:
            return None
        seeds = [derive_seed(self._seed, "sample", row) for row in self._micro_batches[micro_batch_index].tolist()]
        return RowSampler(config.generate, self._model.generation_config, seeds, self._executor.device)

    def _closing_pass(self, pass_index: int) -> float:
        """Return the pass that closed the stream of `pass_index`, or infinity while that stream is open."""
        return self._closing_passes.get(pass_index % self._stream_count, math.inf)

    def _split_by_max_new_tokens(self, example_indices: Array) -> list[Array]:
        """Split a micro-batch so that a prompt that leaves few positions free does not cut the other answers short."""
        prompts = self._job.task.load_prompts(self._examples, example_indices)
        limits = np.array([self._build_generation_config(len(prompt)).max_new_tokens for prompt in prompts])
        return [example_indices[limits == limit] for limit in np.unique(limits)]

    def _build_generation_config(self, prompt_length: int) -> Any:
        settings = build_generation_config(self._model, self._job.config, self._max_target_length, prompt_length)
        vars(settings).update(self._job.task.generation_settings)
        return settings

    def _make_image_loader(self, segment: int, micro_batch_index: int) -> PromptLoader | None:
        """Return what gives a segment the inputs of a micro-batch's prompts, if the task has images."""
        task = self._job.task
        if not isinstance(task, ImageTextTask):
            return None
        unread_inputs = self._job.find_unread_inputs([self._plan.segments[segment]])
        return PromptLoader(task, self._examples, self._micro_batches[micro_batch_index], unread_inputs)

    def _get_prompts(self, micro_batch_index: int) -> list[Array]:
        return self._job.task.load_prompts(self._examples, self._micro_batches[micro_batch_index])


def find_generation_links(plan: Plan) -> set[tuple[int, int]]:
    """Return the (sender, receiver) pairs of stages between which generating sends messages."""
    pairs = set()
    for link in _find_segment_links(plan):
        sender = plan.segments[link.source].stage
        receiver = plan.segments[link.target].stage
        if sender != receiver:
            pairs.add((sender, receiver))
    return pairs


def _find_segment_links(plan: Plan) -> list[_SegmentLink]:
    """Return the links that carry activations, and then the one that takes requests back to the first segment."""
    links = []
    for target, segment in enumerate(plan.segments):
        for source in segment.sources:
            links.append(_SegmentLink(source, target))
    links.append(_SegmentLink(len(plan.segments) - 1, 0))
    return links
