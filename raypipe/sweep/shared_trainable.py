"""A trial on shared stages, as Tune sees it.

Its `Trainer` runs in the sweep's own process (shared_trials.py), beside those of the other trials. Tune's actor only
passes calls on to it, and so never imports torch.
"""

from typing import Any

from raypipe.sweep.run_calls import RunProxy
from raypipe.sweep.templates import TrialTemplate
from raypipe.sweep.trainable import PipelineTrainable

UNSHARED_KEY = "unshared"
"""A trial's last result has this key if the trial is to go on alone. Its value is the reason."""


class SharedTrainable(PipelineTrainable):
    """A trainable that reserves no stages. `make_shared_trainable` tells it where its runs are."""

    address: str

    @classmethod
    def request_stage_bundles(cls, config: dict[str, Any]) -> list[dict[str, float]]:
        return []

    def _start_run(self) -> RunProxy:
        return RunProxy(self.address, self._name)

    def _take_result(self, result: dict[str, Any]) -> None:
        self._warnings += result["warnings"]
        if UNSHARED_KEY in result:
            self._end_run(None)
        else:
            super()._take_result(result)


def make_shared_trainable(template: TrialTemplate, address: str) -> type:
    """Return a subclass of `SharedTrainable` for the runs that are served at `address`."""
    return type("raypipe", (SharedTrainable,), {"template": template, "address": address})
