"""Keeps objects alive until a GPU has finished with their memory."""

import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from typing import Any

from opforge.errors import DeviceError


def release_after(events: Iterable[Any], owners: object) -> None:
    """Returns at once."""
    waiting_room().put((events, owners))


@cache
def waiting_room() -> SimpleQueue[Any]:
    """Once it exists, `release_after` is safe in a finaliser too."""
    queue: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_serve, args=(queue,), name="opforge-release", daemon=True).start()
    return queue


def _serve(queue: SimpleQueue[Any]) -> None:
    from opforge.runtime.gpu import ignore_captures_in_this_thread

    ignore_captures_in_this_thread()
    while True:
        _wait(*queue.get())


def _wait(events: Iterable[Any], owners: object) -> None:
    with suppress(DeviceError):  # After a fault, nothing is running.
        for event in events:
            event.wait()
