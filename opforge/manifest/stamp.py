"""What a plan depends on besides its call: the tuning table, and where calls are recorded."""

import os
from collections.abc import Hashable
from time import monotonic

from opforge.manifest import tuning, workload

SECONDS_BETWEEN_LOOKS = 0.005

_recent: Hashable = None
_recent_until = 0.0


def stamp() -> Hashable:
    return tuning.table_stamp(), os.environ.get(workload.VARIABLE)


def recent_stamp() -> Hashable:
    """At most a few milliseconds old: asking the file system takes as long as a launch."""
    global _recent, _recent_until
    if monotonic() > _recent_until:
        _recent = hash(stamp())
        _recent_until = monotonic() + SECONDS_BETWEEN_LOOKS
    return _recent
