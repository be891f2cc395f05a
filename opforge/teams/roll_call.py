"""Small exchanges through a process group's store. Unlike a collective, one can say who did not come."""

import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from opforge.errors import DeviceError, UnsupportedError


class RollCall:
    def __init__(self, group: Any, timeout: float) -> None:
        self.rank, self.ranks, self.timeout = dist.get_rank(group), dist.get_world_size(group), timeout
        store = group.get_group_store()
        # Every rank counts its own teams, and so arrives at the same prefix.
        self._store = dist.PrefixStore(f"opforge/{store.add(f'opforge/teams/{self.rank}', 1)}", store)
        self._round = 0

    def __call__(self, said: Any) -> list[Any]:
        """What each rank said."""
        self._round += 1
        keys = [f"{self._round}/{rank}" for rank in range(self.ranks)]
        try:
            self._store.set(keys[self.rank], json.dumps(said))
            absent = []
            try:
                self._store.wait(keys, timedelta(seconds=self.timeout))
            except dist.DistStoreError:
                absent = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
            # The first verdict holds for all, or a late rank would find everyone's keys and go on alone.
            if absent := json.loads(self._store.compare_set(f"{self._round}/absent", "", json.dumps(absent))):
                named = f"rank{'s' * (len(absent) > 1)} {', '.join(map(str, absent))}"
                raise DeviceError(f"{named} did not come within the timeout of {self.timeout:g} s")
            answers = [json.loads(value) for value in self._store.multi_get(keys)]
            # All have come to this round, so all have read the last.
            for name in (self.rank, *["absent"] * (self.rank == 0)):
                self._store.delete_key(f"{self._round - 1}/{name}")
        except dist.DistError as error:
            raise DeviceError(f"the group's store is gone; without torchrun, it lives in rank 0 ({error})") from None
        return answers

    def on_all_ranks(self, step: Callable[[], Any]) -> Any:
        """This rank's result; or, if the step fails on any rank, the same UnsupportedError on all."""
        result, complaint = None, None
        try:
            result = step()
        except (RuntimeError, ImportError) as error:
            complaint = f"rank {self.rank}: {error}"
        if complaints := [each for each in self(complaint) if each]:
            raise UnsupportedError(complaints[0])
        return result
