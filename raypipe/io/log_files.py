"""Files that grow, such as logs. An object can't be appended to, so those of a remote run are written here and sent."""

from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from raypipe.io.storage import Location, Remote, cache_folder, copy_file


class LogFiles:
    def __init__(self, folder: Location) -> None:
        self._folder, self._sent = folder, dict[str, int]()
        self._scratch: TemporaryDirectory[str] | None = None

    def local_path(self, name: str) -> Path:
        """The local file to append to. `name` is relative to the folder."""
        if isinstance(self._folder, Path):
            path = self._folder / name
        else:
            self._scratch = self._scratch or TemporaryDirectory(dir=cache_folder("spools"))
            path = Path(self._scratch.name, name)
            if name not in self._sent and (self._folder / name).is_file():
                copy_file(self._folder / name, path)
            self._sent.setdefault(name, -1)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def upload(self) -> None:
        """Those that have grown. A log that can't be sent must not end the run."""
        for name, size in list(self._sent.items()):
            assert self._scratch is not None and isinstance(self._folder, Remote)
            with suppress(OSError):
                if (now := (path := Path(self._scratch.name, name)).stat().st_size) != size:
                    copy_file(path, self._folder / name)
                    self._sent[name] = now
