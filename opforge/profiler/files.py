"""Result files that several sweeps may want at once, and that never lose a finished row."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from itertools import count
from pathlib import Path

from opforge.errors import ArgumentError
from opforge.manifest.files import open_locked

# A sweep that is ending holds its claim alone for an instant, which must not turn away one that is starting.
_CLAIM_TRIES, _SECONDS_BETWEEN_TRIES = 5, 0.05


def require_writable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise ArgumentError(f"{path} is not a regular file")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ArgumentError(f"{path} cannot be written; does its folder exist?")


@contextmanager
def claim(path: Path, *, shared: bool) -> Iterator[None]:
    """Reserves a file for a sweep. Sweeps that only add to it may share it; one that replaces it must be alone."""
    # The lock is on a file beside it, since the file itself may not exist yet, and is renamed when it is replaced.
    target = path.resolve()
    marker = target.with_name(f".{target.name}.lock")
    with _lock_marker(marker, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, path) as held:
        try:
            yield
        finally:
            with suppress(OSError):  # Only the last sweep to end gets this lock, and removes the marker.
                fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                marker.unlink()


def _lock_marker(marker: Path, lock: int, path: Path) -> FileIO:
    for _ in range(_CLAIM_TRIES):
        try:
            return open_locked(marker, lock | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_SECONDS_BETWEEN_TRIES)
    raise ArgumentError(f"another sweep is writing {path}; name another file, or pass --append to both")


def set_aside(path: Path) -> None:
    """Keeps an existing file as FILE~. An earlier FILE~ becomes the first free one of FILE.~1~, FILE.~2~ and so on."""
    if not path.is_file():
        return
    latest = Path(f"{path}~")
    if latest.exists():
        numbered = (Path(f"{path}.~{number}~") for number in count(1))
        latest.rename(next(backup for backup in numbered if not backup.exists()))
    path.rename(latest)


class GrowingFile:
    """Holds whole records only, even with several writers. Nothing is touched until the first record comes."""

    def __init__(self, path: Path, header: str, keep: bool) -> None:
        self.path = path
        self.header = header
        self.replaces = not keep

    def add(self, record: str) -> None:
        if self.replaces:
            set_aside(self.path)
            self.replaces = False
        with open_locked(self.path) as file:
            end = file.seek(0, os.SEEK_END)
            if end and os.pread(file.fileno(), 1, end - 1) != b"\n":
                torn = self.torn_bytes()
                end = file.truncate(end - torn)
                record = record if torn else "\n" + record
            data = (record if end else self.header + record).encode(errors="backslashreplace")
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError as error:
                file.truncate(end)
                raise OSError(error.errno, error.strerror, str(self.path)) from None

    def torn_bytes(self) -> int:
        """How much to drop of a last line that has no line end."""
        return 0
