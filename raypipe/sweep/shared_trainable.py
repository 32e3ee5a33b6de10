"""A trial on shared stages, as Tune sees it.

Its `Trainer` runs in the sweep's own process (shared_trials.py), beside those of the other trials. Tune's actor only
passes calls on to it, and so never imports torch.
"""

from dataclasses import dataclass
from multiprocessing.connection import Client
from typing import Any

from raypipe.sweep.templates import TrialTemplate
from raypipe.sweep.trainable import PipelineTrainable

UNSHARED_KEY = "unshared"
"""A trial's last result has this key if the trial is to go on alone. Its value is the reason."""


@dataclass(frozen=True)
class _RunProxy:
    """Stands for the `TrialRun` of one trial in the sweep's process."""

    address: str
    name: str

    def advance(self) -> dict[str, Any]:
        result: dict[str, Any] = self._call("advance")
        return result

    def request_stop(self) -> bool:
        return bool(self._call("request_stop"))

    def save(self) -> None:
        """Do nothing: a sweep file has no scheduler that pauses a trial."""

    def close(self) -> None:
        """Do nothing: the sweep's process closes the run when Tune ends the trial, even if this actor has died."""

    def _call(self, method: str) -> Any:
        with Client(self.address) as connection:
            connection.send((method, self.name))
            answer = connection.recv()
        if isinstance(answer, BaseException):
            raise answer
        return answer


class SharedTrainable(PipelineTrainable):
    """A trainable that reserves no stages. `make_shared_trainable` tells it where its runs are."""

    address: str

    @classmethod
    def request_stage_bundles(cls, config: dict[str, Any]) -> list[dict[str, float]]:
        return []

    def _start_run(self) -> _RunProxy:
        return _RunProxy(self.address, self._name)

    def _take_result(self, result: dict[str, Any]) -> None:
        self._warnings += result["warnings"]
        if UNSHARED_KEY in result:
            self._end_run(None)
        else:
            super()._take_result(result)


def make_shared_trainable(template: TrialTemplate, address: str) -> type:
    """Return a subclass of `SharedTrainable` for the runs that are served at `address`."""
    return type("raypipe", (SharedTrainable,), {"template": template, "address": address})
