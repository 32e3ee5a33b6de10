"""A trial's placement group, which has its driver in the first bundle and a stage in each other."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import ray

from raypipe.config import Config, Devices
from raypipe.config.schema import DeviceType
from raypipe.engine.pipeline import Pipeline
from raypipe.errors import RunError
from raypipe.runtime.launcher import Say, actors_in
from raypipe.runtime.remote_pipeline import RemotePipeline


class TrialLauncher:
    """Its actors outlast a trial that ends well, so the next in the same group need not wait for new ones."""

    def __init__(self) -> None:
        self._group: Any = ray.util.get_current_placement_group()
        self.bundles = range(1, self._group.bundle_count)
        self._stack = ExitStack()
        self._kept: tuple[bool, RemotePipeline] | None = None

    def choose_devices(self, config: Config) -> Devices:
        resources = self._group.bundle_specs[1]
        device: DeviceType = "cuda" if "GPU" in resources else "cpu"
        stages = len(self.bundles) // config.replicas
        return Devices.of(config.with_changes(cpus_per_stage=resources["CPU"]), device, stages)

    @contextmanager
    def start(self, config: Config, devices: Devices, say: Say) -> Iterator[Pipeline]:
        try:
            if self._kept is None or self._kept[0] != config.deterministic:
                self.close()
                self._kept = (
                    config.deterministic,
                    self._stack.enter_context(actors_in(self._group, self.bundles, config, devices, say)),
                )
            self._kept[1].calls.freeze_timeout = config.freeze_timeout
            yield self._kept[1]
        except Exception:
            self.close()
            raise
        finally:
            with suppress(RunError):  # the next trial will find that out, and start others
                if self._kept is not None:
                    self._kept[1].unload()

    def close(self) -> None:
        self._kept = None
        self._stack.close()
