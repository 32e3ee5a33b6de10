"""`min_stages`: training on fewer stages while nodes are missing, and on more again once they return."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from raypipe.config import Config, Devices
from raypipe.console.display import Display
from raypipe.engine.job import Workload
from raypipe.errors import ConfigError
from raypipe.messages import plural
from raypipe.planner.layout import spread_segments
from raypipe.results.run_folder import RunFolder
from raypipe.results.tables import RunTables
from raypipe.runtime.elastic import Reservation, reserve_what_is_there
from raypipe.runtime.launcher import ClusterLauncher
from raypipe.runtime.resources import choose_stage_resources


class Resizer:
    """Decides how many stages each attempt of a run gets."""

    def __init__(self, config: Config, launcher: ClusterLauncher, folder: RunFolder, display: Display) -> None:
        assert config.min_stages is not None
        self._config = config
        self._launcher = launcher
        self._folder = folder
        self._display = display
        self._min_stages = config.min_stages
        """This rises when the model turns out not to fit."""
        self._earlier_configs: dict[int, Config] = {}
        """What the run has recorded of its earlier attempts, by their number of stages."""
        self._reservation: Reservation | None = None
        """That of the latest attempt."""
        self._is_growing = False

    def check_first_devices(self, devices: Devices) -> None:
        """Refuse a new run whose default number of stages is below `min_stages`."""
        if devices.stages < self._min_stages:
            raise ConfigError(
                f"min_stages={self._min_stages} is more than the {plural(devices.stages, 'stage')} that the run gets "
                "here by default. Lower it, or set stages."
            )

    @contextmanager
    def reserve(self, devices: Devices) -> Iterator[Reservation]:
        """Reserve `devices`, or the part of them that is there."""
        stored = self._folder.stored_config
        if stored is not None:
            assert stored.stages is not None
            self._earlier_configs[stored.stages] = stored
        if self._config.stages is None:  # one for each GPU, of which some may be missing by now
            devices = replace(devices, stages=max(devices.stages, self._min_stages, self._find_most_stages()))

        patience = 0 if self._is_growing else self._config.node_timeout
        self._is_growing = False
        resources = choose_stage_resources(devices, self._launcher.cluster)
        self._launcher.check_capacity_once(resources, self._min_stages * devices.replicas, self._display.info)
        with reserve_what_is_there(devices, resources, self._min_stages, patience, self._display.info) as reservation:
            self._reservation = reservation
            if self.is_short:
                self._display.warn(
                    f"The cluster has room for {reservation.devices.stages} of the {devices.stages} stages, so the run "
                    "goes on with those. It grows back at a checkpoint once nodes return."
                )
            yield reservation

    def _find_most_stages(self) -> int:
        """Return the most stages that the run has had, under this command or an earlier one."""
        rows = RunTables.read(self._folder.path, names=("stages",)).stages
        return max([0, *self._earlier_configs, *(row["stage"] + 1 for row in rows)])

    @property
    def is_short(self) -> bool:
        """Whether the latest attempt has fewer stages than the run asks for."""
        return self._reservation is not None and bool(self._reservation.missing_stages)

    def should_grow(self) -> bool:
        """Return whether nodes have returned, so that the run should restart on more stages."""
        if self._reservation is None:
            return False
        returned = self._reservation.count_returned_stages()
        if returned:
            stages = self._reservation.devices.stages + returned
            self._display.info(f"The cluster has room for {stages} stages again, so the run restarts on those.")
            self._is_growing = True
        return self._is_growing

    def wait_for_more_stages(self, shortage: str) -> None:
        """Note that the model does not fit on the latest attempt's stages, so that the next one waits for more."""
        assert self._reservation is not None
        stages = self._reservation.devices.stages
        self._min_stages = stages + 1
        self._display.warn(
            f"The model does not fit on {plural(stages, 'stage')}, so the run waits for nodes. {shortage}"
        )

    def fit_layout(self, workload: Workload, devices: Devices) -> Config:
        """Return the workload's config with a layout for `devices`, where the user's is for another number of stages.

        The result of an asynchronous run depends on its cuts, so it keeps them, and only their placement changes.
        """
        config = workload.config
        stored = self._folder.stored_config
        if self.is_short:
            memory = min(config.memory) if isinstance(config.memory, list) else config.memory
            recompute = None if isinstance(config.recompute, list) else config.recompute
            config = config.with_changes(cuts=None, placement=None, segments=None, recompute=recompute, memory=memory)
        if not config.is_asynchronous or config.cuts is not None or stored is None or stored.stages == devices.stages:
            return config

        earlier = self._earlier_configs.get(devices.stages)
        if earlier is not None and earlier.cuts == stored.cuts:
            return config.with_changes(cuts=earlier.cuts, placement=earlier.placement)
        placement = spread_segments(workload.graph, stored.cuts or [], devices.stages)
        if placement is None:  # it is resumed with more stages than it has segments
            return config
        return config.with_changes(cuts=stored.cuts, placement=placement)
