"""What a caller of `raypipe.train` may pass as Python objects, in the place of names in the config."""

from typing import Any, NamedTuple

from raypipe.errors import ConfigError

CUSTOM = "custom"


class Objects(NamedTuple):
    model: Any
    loss: Any
    data: Any
    eval_data: Any

    def settings(self) -> dict[str, Any]:
        """What stands for them in the config."""
        if missing := [name for name in ("model", "loss", "data") if getattr(self, name) is None]:
            raise ConfigError(f"The arguments model, loss and data go together. Also pass {' and '.join(missing)}.")
        if not callable(self.loss):
            raise ConfigError("loss should be a function from the model's output and the targets to their mean loss.")
        evaluation = None if self.eval_data is None else "<eval_data>"
        return {
            "model": f"<{type(self.model).__name__}>",
            "task": CUSTOM,
            "data.train": "<data>",
            "data.eval": evaluation,
        }
