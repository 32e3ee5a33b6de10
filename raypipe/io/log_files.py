"""Files of a run that grow, such as logs and TensorBoard events."""

from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from raypipe.io.storage import Location, cache_folder, copy_file


class LogFiles:
    """Gives local files to append to, for a folder that may be in an object store.

    An object can't be appended to, so the logs of a remote folder are written on this node, and `upload` sends them.
    """

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._scratch: TemporaryDirectory[str] | None = None
        self._uploaded_bytes: dict[str, int | None] = {}  # By name, and None before a file's first upload.

    def local_path(self, name: str) -> Path:
        """Return the local file to append to for `name`, which is relative to the folder."""
        if isinstance(self._folder, Path):
            path = self._folder / name
        else:
            path = self._scratch_path(name)
            if name not in self._uploaded_bytes:
                if (self._folder / name).is_file():  # A resumed run continues its logs.
                    copy_file(self._folder / name, path)
                self._uploaded_bytes[name] = None
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def upload(self) -> None:
        """Upload the files that have grown. Errors are ignored: a log that can't be sent must not end the run."""
        for name, uploaded_bytes in list(self._uploaded_bytes.items()):
            path = self._scratch_path(name)
            with suppress(OSError):
                size = path.stat().st_size
                if size != uploaded_bytes:
                    copy_file(path, self._folder / name)
                    self._uploaded_bytes[name] = size

    def _scratch_path(self, name: str) -> Path:
        if self._scratch is None:
            self._scratch = TemporaryDirectory(dir=cache_folder("uploads"))
        return Path(self._scratch.name, name)
