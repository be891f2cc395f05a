"""Compiled files on disk. Writes are atomic, so any number of processes can share the folder."""

import fcntl
import hashlib
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from opforge.runtime.locks import freed_on_fork

_MOST_BYTES = 2 << 30
_MOST_FILES = 4
_MOST_WAIT_SECONDS = 15
_warned_folders: set[Path] = set()
_warning_lock = freed_on_fork(threading.Lock())


def cache_folder() -> Path:
    if chosen := os.environ.get("OPFORGE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "opforge")


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    content = look_up(key)
    if content is None:
        content = build()
        store(key, content)
    return content


def look_up(key: str) -> bytes | None:
    with suppress(OSError):
        entry = _open(cache_folder()).get(_digest(key.encode()), b"")
        # The store hands back a truncated file as a hit.
        if entry[:32] == _digest(entry[32:]):
            return entry[32:]
    return None


def store(key: str, content: bytes) -> None:
    folder = cache_folder()
    try:
        _open(folder)[_digest(key.encode())] = _digest(content) + content
    except OSError as error:
        with _warning_lock:
            if folder not in _warned_folders:
                _warned_folders.add(folder)
                warnings.warn(f"opforge cannot cache in {folder} ({error}); kernels stay in memory", stacklevel=1)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def cached_file(key: str, suffix: str, build: Callable[[Path], None]) -> Path | None:
    """A large file that saves a tool time, built by one process at a time. None if it cannot be had."""
    folder = cache_folder() / "files"
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()}{suffix}"
    try:
        if path.exists():
            return path
        folder.mkdir(parents=True, exist_ok=True)
        with _turn(folder / "lock"):
            if not path.exists():
                build(folder / "draft")
                os.replace(folder / "draft", path)
                by_age = sorted(folder.glob(f"*{suffix}"), key=os.path.getmtime)
                for old in by_age[:-_MOST_FILES]:
                    old.unlink()
    except OSError:
        return None
    return path


@contextmanager
def _turn(lock_path: Path) -> Iterator[None]:
    """Raises BlockingIOError rather than wait long, since the holder may be a stopped process."""
    deadline = time.monotonic() + _MOST_WAIT_SECONDS
    with open(lock_path, "w") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would not do, if a child was forked meanwhile.


@cache
def _open(folder: Path) -> Any:
    from cuda.core.utils import FileStreamProgramCache

    return FileStreamProgramCache(folder / "kernels", max_size_bytes=_MOST_BYTES)
