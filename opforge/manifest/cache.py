"""Compiled files on disk. Writes are atomic, so any number of processes can share the folder, and none waits."""

import fcntl
import hashlib
import os
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from opforge.runtime.locks import freed_on_fork

_MOST_BYTES = 2 << 30
_MOST_FILES = 4
_warned_folders: set[Path] = set()
_warning_lock = freed_on_fork(threading.Lock())


def cache_folder() -> Path:
    if chosen := os.environ.get("OPFORGE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "opforge")


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    folder, name = cache_folder(), hashlib.sha256(key.encode()).digest()
    with suppress(OSError):
        entry = _open(folder).get(name, b"")
        # The store hands back a truncated file as a hit.
        if entry[:32] == hashlib.sha256(entry[32:]).digest():
            return entry[32:]
    content = build()
    try:
        _open(folder)[name] = hashlib.sha256(content).digest() + content
    except OSError as error:
        with _warning_lock:
            if folder not in _warned_folders:
                _warned_folders.add(folder)
                warnings.warn(f"opforge cannot cache in {folder} ({error}); kernels stay in memory", stacklevel=1)
    return content


def cached_file(key: str, suffix: str, build: Callable[[Path], None]) -> Path | None:
    """A large file that saves a tool time. None while another thread or process builds it, or if it cannot be kept."""
    folder = cache_folder() / "files"
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()}{suffix}"
    try:
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with open(folder / "lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                build(folder / "draft")
                os.replace(folder / "draft", path)
                by_age = sorted(folder.glob(f"*{suffix}"), key=os.path.getmtime)
                for old in by_age[:-_MOST_FILES]:
                    old.unlink()
    except OSError:
        return None
    return path


@cache
def _open(folder: Path) -> Any:
    from cuda.core.utils import FileStreamProgramCache

    return FileStreamProgramCache(folder / "kernels", max_size_bytes=_MOST_BYTES)
