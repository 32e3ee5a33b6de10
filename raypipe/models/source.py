"""What a model's origin has to offer. `hub` reads a Hugging Face model, and `module` any `torch.nn.Module`."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from raypipe.io.manifest import FileManifest


class ModelSource(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def identity(self) -> Any:
        """Plain data that changes with the model's structure."""

    @property
    def manifest(self) -> FileManifest | None:
        """The files that the stages read."""

    def load(self, wanted: Collection[str] | None, seed: int) -> tuple[nn.Module, list[str]]:
        """The model with its buffers and at least the `wanted` parameters; others may be on the meta device.

        With None, it only needs to be tied as it will be in training. Also returns the names drawn from `seed`.
        """

    def heads(self, model: nn.Module) -> list[str]:
        """The modules that belong to the task and not to the pretrained model."""

    def as_saved(self, model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """`tensors`, given under all their names, as they go into the exported files."""

    def write_configs(self, skeleton: nn.Module, folder: Path) -> None:
        """Add to the exported folder all but the weights."""
