"""A pipeline whose stages are other processes, as the driver sees it."""

import uuid
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import ray
import torch

from raypipe.config import Config, Devices
from raypipe.engine.job import Job
from raypipe.engine.pipeline import DeviceInfo, LinkSpeed, ProgressCallback
from raypipe.engine.stage import Stage
from raypipe.errors import ConfigError
from raypipe.io.manifest import FileManifest
from raypipe.io.storage import Location
from raypipe.runtime.actor import CallThread, Line
from raypipe.runtime.calls import Calls
from raypipe.runtime.stage_host import Meeting
from raypipe.schedules.plan import Plan

T = TypeVar("T")
_PIECE = 32 << 20


class RemotePipeline:
    def __init__(self, lines: list[Line], config: Config, devices: Devices, threads: int, meetings: Path) -> None:
        self.calls, self._meetings, self._all = Calls(lines, config.freeze_timeout), meetings, range(len(lines))
        starts = {
            index: line(CallThread.MAIN, "start", index, devices.device, threads) for index, line in enumerate(lines)
        }
        described = self.calls.results(starts)
        sharing = Counter(pool for _, pool in described)
        self.devices: list[DeviceInfo] = [
            each._replace(memory=each.memory // sharing[pool]) for each, pool in described
        ]

    def on_device(self, worker: int, function: Callable[[torch.device], T]) -> T:
        return self.calls.call([worker], "on_device", function)[0]

    def time_link(self, transport: str, first: int, second: int) -> LinkSpeed:
        pair, lines = [first, second], [self.calls.lines[first], self.calls.lines[second]]
        return LinkSpeed(*self.calls.call(pair, "time_link", transport, pair, self._meeting(), lines)[0])

    def send_files(self, cargo: list[FileManifest], say: Callable[[str], None]) -> None:
        receivers = list({device.node: worker for worker, device in enumerate(self.devices)}.values())
        for each in cargo:
            lacking = dict(zip(receivers, self.calls.call(receivers, "lacking", each), strict=True))
            for name in sorted({name for names in lacking.values() for name in names}):
                workers, path = [worker for worker in receivers if name in lacking[worker]], each.folder / name
                say(f"Sending {name} ({path.stat().st_size / 1e6:,.1f} MB) to {len(workers)} of the nodes")
                with path.open("rb") as file:
                    for piece in iter(partial(file.read, _PIECE), b""):
                        self.calls.call(workers, "receive", each, name, piece)
                self.calls.call(workers, "receive", each, name, None)

    def check_visible(self, file: Location) -> None:
        for stage, problem in enumerate(self.calls.call(self._all, "why_unseen", file, file.read_bytes())):
            if problem:
                fix = "Name an s3:// or gs:// URI, or a folder on a disk that all nodes share"
                raise ConfigError(
                    f"Stage {stage} runs on a node that can't see out={file.parent} ({problem}), and each stage writes "
                    f"its own checkpoints. {fix if isinstance(file, Path) else 'Give every node access to the bucket'}."
                )

    def load(self, job: Job, plan: Plan, out: Location) -> None:
        self.calls.call(self._all, "load", job, plan, out, self._meeting(), self.calls.lines)

    def unload(self) -> None:
        self.calls.call(self._all, "unload")

    def run_on_stages(self, method: Callable[[Stage], Any], watch: ProgressCallback | None = None) -> list[Any]:
        def look() -> None:
            if watch is not None:
                watch(self.query_stages(Stage.progress))

        results = self.calls.results(
            {each: self.calls.lines[each](CallThread.MAIN, "run", method) for each in self._all}, look
        )
        look()
        return results

    def query_stages(self, method: Callable[[Stage], Any]) -> list[Any]:
        return self.calls.call(self._all, "answer", method, lane=CallThread.CONTROL)

    def _meeting(self) -> Meeting:
        """torch's TCP store is one more open port, so stages on the driver's node meet in a file."""
        if {each.node for each in self.devices} == {ray.get_runtime_context().get_node_id()}:
            return self._meetings / uuid.uuid4().hex
        return self.calls.call([0], "serve_store")[0]
