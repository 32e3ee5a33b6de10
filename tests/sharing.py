"""Running trials on shared stages without Tune, and comparing each with the same config run alone."""

from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import peft
import torch
from safetensors.torch import load_file

from raypipe.config import json_settings
from raypipe.engine.local_pipeline import LocalPipeline
from raypipe.sweep.shared_trials import SharedTrials, plan_group
from raypipe.sweep.sharing import group_trials
from raypipe.sweep.trials import Trial
from raypipe.trackers.sender import TrackerGroup
from raypipe.trainer import shared_pipeline
from raypipe.trainer.sharing_coordinator import SharingCoordinator
from tests.harness import LOCAL, RecordingDisplay, config_of, devices_of, prepared_of, run


class SharedRun:
    """The trials of some settings, each of which names its own `out` in one folder.

    `start_workers(config, devices, say)` yields the stages. By default they run in this process, in short parts.
    """

    def __init__(self, all_settings, start_workers=None):
        self.trials = []
        workloads = {}
        for settings in all_settings:
            config, _ = config_of(LOCAL | settings)
            self.trials.append(Trial(Path(config.out).name, json_settings(config), config))
            workloads[self.trials[-1].name] = prepared_of(LOCAL | settings).workload
        (self.group,), reasons = group_trials(self.trials, lambda trial: workloads[trial.name])
        assert not reasons
        self.folder = Path(config.out).parent
        self.display = RecordingDisplay()
        self.pipelines = []
        self.on_exchange = lambda pipeline: None
        self.stages = SharingCoordinator(
            self.group.workloads, devices_of(config), start_workers or self._start_here, None, self.display
        )
        self.runs = SharedTrials(self.group, self.stages, self.folder, TrackerGroup(str(self.folder), "."))

    def _start_here(self, config, devices, say):
        shared_run = self

        class TakingTurns(LocalPipeline):
            """In one process, the stages draw from the same generators as the trials' drivers."""

            def run_on_shared(self, function):
                with shared_run.stages.turn():
                    shared_run.on_exchange(self)
                    return super().run_on_shared(function)

        self.pipelines.append(TakingTurns(devices.device))
        return nullcontext(self.pipelines[-1])

    def run(self, parallel=None):
        """Return the last result or the error of each trial, by its name."""
        with patch.object(shared_pipeline, "PART_SECONDS", 0), ThreadPoolExecutor(16) as threads, self.stages:
            with self.stages.turn():
                self.left_out = plan_group(self.group, self.stages, parallel, self.display)
            names = [trial.name for trial in self.trials if trial.name not in self.left_out]
            endings = {name: threads.submit(self._run_to_the_end, name) for name in names}
            while wait(endings.values(), 0.05).not_done:
                self.stages.restart_if_needed(print)
        return {name: ending.exception() or ending.result() for name, ending in endings.items()}

    def _run_to_the_end(self, name):
        warnings = []
        while True:
            result = self.runs.advance(name)
            warnings += result["warnings"]
            if result["done"]:
                return result | {"warnings": warnings}


def assert_same_run(folder, expected, tolerance=1e-5):
    """Assert that two run folders have the same adapter, losses and scores. `ppl` only repeats `eval_loss`."""
    folder, expected = Path(folder), Path(expected)
    adapter, expected_adapter = (load_file(path / "adapter/adapter_model.safetensors") for path in (folder, expected))
    torch.testing.assert_close(adapter, expected_adapter, rtol=0, atol=tolerance)
    assert any(weight.any() for name, weight in adapter.items() if "lora_B" in name)
    assert peft.LoraConfig.from_pretrained(folder / "adapter") == peft.LoraConfig.from_pretrained(expected / "adapter")
    for name, ignored in (("steps", ["seconds", "tokens_per_second", "mfu"]), ("evals", ["total_time", "ppl"])):
        table, expected_table = (pd.read_parquet(path / f"{name}.parquet") for path in (folder, expected))
        pd.testing.assert_frame_equal(
            table.drop(columns=ignored, errors="ignore"),
            expected_table.drop(columns=ignored, errors="ignore"),
            rtol=0,
            atol=tolerance,
        )


def assert_as_alone(settings, tolerance=1e-5):
    """Run the settings of a trial alone, on the layout that the planner then chooses, and compare."""
    alone = run(settings | {"out": f"{settings['out']}-alone"})
    assert_same_run(settings["out"], alone.path, tolerance)
    return alone
