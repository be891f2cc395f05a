"""Compiled files on disk. Writes are atomic, so any number of processes can share the folder with no lock."""

import hashlib
import os
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

_MOST_BYTES = 2 << 30
_warned_folders: set[Path] = set()
_warning_lock = threading.Lock()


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


@cache
def _open(folder: Path) -> Any:
    from cuda.core.utils import FileStreamProgramCache

    return FileStreamProgramCache(folder / "kernels", max_size_bytes=_MOST_BYTES)
