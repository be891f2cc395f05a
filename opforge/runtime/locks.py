"""Locks that a forked child finds free. The thread that held one at the fork is not there to release it."""

import os
import weakref
from typing import Any, TypeVar

_AnyLock = TypeVar("_AnyLock")
_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def freed_on_fork(lock: _AnyLock) -> _AnyLock:
    """Takes a `threading.Lock` or `RLock`, and gives it back."""
    _locks.add(lock)
    return lock


def _free_all() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # What the standard library calls on its own locks.


os.register_at_fork(after_in_child=_free_all)
