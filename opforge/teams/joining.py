"""Makes a team of a process group. This is the one file that uses torch's private symmetric memory."""

import os
import socket
import warnings
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from opforge.errors import ArgumentError, MissingToolError, UnsupportedError
from opforge.generator.team import MOST_RANKS, TeamMemory, member_bytes
from opforge.runtime.device import Buffer, open_device, why_no_gpu
from opforge.runtime.heap import Heap, Mapped, no_heap
from opforge.runtime.peers import Peers, Seat

# Before 2.16, torch numbers its rendezvous by process and not by group, and hangs on ranks whose numbers differ.
_rendezvous_made = 0
_UNEVEN = "some ranks have joined more teams or made more heaps than others, which hangs torch before 2.16"


def require_torch(purpose: str) -> Any:
    if find_spec("torch") is None:
        raise MissingToolError(f"{purpose} needs torch, which is not installed; it is opforge's [torch] extra")
    return import_module("torch")


def join(group: Any, timeout: float, buffer_bytes: int, heap_bytes: int, transport: str | None) -> Any:
    """A Seat if every rank can map every other's memory, else a ProcessGroupTransport. All ranks get the same."""
    torch = require_torch("a team of processes")
    from opforge.teams.process_group import ProcessGroupTransport
    from opforge.teams.roll_call import RollCall

    dist = torch.distributed
    if not dist.is_initialized():
        raise ArgumentError("there is no process group; start under torchrun, and call init_process_group first")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ArgumentError(f"group is {group!r}; pass a process group that this rank belongs to")
    roll_call = RollCall(group, timeout)
    gpu = torch.cuda.get_device_properties() if torch.cuda.is_available() and not why_no_gpu() else None
    own = {
        "host": socket.gethostname(),
        "uuid": gpu and str(gpu.uuid),
        "model": gpu and [gpu.name, gpu.multi_processor_count],
        "rendezvous": _rendezvous_count(),
    }
    settings = {"buffer_bytes": buffer_bytes, "heap_bytes": heap_bytes, "transport": transport}
    facts = roll_call(own | settings)
    for setting in settings:
        if any(each[setting] != facts[0][setting] for each in facts):
            raise ArgumentError(f"the ranks disagree on {setting}: {[each[setting] for each in facts]}")
    if transport == "process_group":
        return ProcessGroupTransport(group, roll_call, buffer_bytes, heap_bytes)
    try:
        return _map_peers(group, roll_call, facts, insisted=transport == "peer")
    except UnsupportedError as error:
        if transport == "peer":
            raise UnsupportedError(f"the peer transport cannot be used: {error}") from None
        obstacle = str(error)
    warnings.warn(
        f"the team uses the slower process_group transport: {obstacle}. To choose it, pass transport='process_group'",
        stacklevel=3,
    )
    return ProcessGroupTransport(group, roll_call, buffer_bytes, heap_bytes, obstacle)


def _rendezvous_count() -> int | None:
    """What the ranks must agree on before they make another, if anything."""
    import torch

    major, minor = map(int, torch.__version__.split(".")[:2])
    return _rendezvous_made if (major, minor) < (2, 16) else None


def _require_alike(facts: list[dict[str, Any]]) -> None:
    def differ(fact: str) -> bool:
        return any(each[fact] != facts[0][fact] for each in facts)

    for is_obstacle, reason in (
        (any(each["uuid"] is None for each in facts), "a rank has no GPU"),
        (not 2 <= len(facts) <= MOST_RANKS, f"sharing memory takes 2 to {MOST_RANKS} ranks"),
        (differ("host"), "the ranks are on several nodes"),
        (differ("model"), "the GPUs are of several models"),
        (differ("rendezvous"), _UNEVEN),
    ):
        if is_obstacle:
            raise UnsupportedError(reason)


def _why_no_atomics(ordinal: int, uuids: list[str]) -> str | None:
    """The flags are system-scope atomics, which CUDA promises between two GPUs only over a link with native ones."""
    import torch

    gpu: Any = open_device(ordinal)
    visible = {str(torch.cuda.get_device_properties(each).uuid): each for each in range(torch.cuda.device_count())}
    for rank, uuid in enumerate(uuids):
        if uuid not in visible:
            return f"rank {rank}'s GPU is hidden from another rank, which cannot ask if their link has native atomics"
        if visible[uuid] != ordinal and not gpu.has_native_atomics_with(visible[uuid]):
            return f"a link to rank {rank}'s GPU has no native atomics"
    return None


def _map_peers(group: Any, roll_call: Any, facts: list[dict[str, Any]], *, insisted: bool) -> Seat:
    """Raises the same UnsupportedError on every rank, or on none."""
    import torch

    _require_alike(facts)
    uuids, buffer_bytes = [each["uuid"] for each in facts], facts[0]["buffer_bytes"]
    sharers = max(map(uuids.count, uuids))

    ordinal = torch.cuda.current_device()
    doubts = roll_call(roll_call.on_all_ranks(lambda: _why_no_atomics(ordinal, uuids)))
    if doubt := next(filter(None, doubts), None):
        if not insisted:
            raise UnsupportedError(doubt)
        warnings.warn(f"CUDA does not promise that the peer transport is right here: {doubt}", stacklevel=4)
    nbytes = member_bytes(buffer_bytes)
    shared = _share(group, roll_call, ordinal, sharers, nbytes)
    offsets = tuple(start - shared.memory.address for start in shared.starts.values())
    layout = TeamMemory.of(nbytes, offsets, roll_call.rank, buffer_bytes, sharers)
    heap = Heap(facts[0]["heap_bytes"], partial(_map_heaps, group, roll_call, ordinal, sharers), roll_call)
    peers = Peers(open_device(ordinal), shared.memory, layout, roll_call.timeout, heap)
    roll_call("zeroed")  # No rank may signal one that has yet to clear its flags.
    return Seat(peers, layout)


def _map_heaps(group: Any, roll_call: Any, ordinal: int, sharers: int, nbytes: int) -> Mapped:
    if len(set(roll_call(_rendezvous_count()))) > 1:
        raise UnsupportedError(f"the team cannot make its heap: {_UNEVEN}; call team.empty before joining another")
    try:
        return _share(group, roll_call, ordinal, sharers, nbytes)
    except UnsupportedError as error:
        raise no_heap(nbytes, error) from None


def _share(group: Any, roll_call: Any, ordinal: int, sharers: int, nbytes: int) -> Mapped:
    """New memory on every rank, mapped into all the others."""
    import torch

    def allocate() -> Any:
        if sharers > 1 and os.environ.get("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES") != "1":
            raise RuntimeError("ranks share a GPU; is torch.cuda.set_device missing?")
        symmetric = import_module("torch.distributed._symmetric_memory")
        # Not `symmetric.empty`: its pool hands out old blocks, and a rendezvous hangs unless all ranks got one.
        device = torch.device("cuda", ordinal)
        return symmetric, symmetric._SymmetricMemory.empty_strided_p2p((nbytes,), (1,), torch.int8, device)

    symmetric, memory = roll_call.on_all_ranks(allocate)
    global _rendezvous_made
    _rendezvous_made += 1
    handle = roll_call.on_all_ranks(lambda: symmetric.rendezvous(memory, group))
    torch.cuda.synchronize(ordinal)  # torch may still be clearing it.
    return Mapped(Buffer(memory.data_ptr(), (memory, handle)), dict(enumerate(handle.buffer_ptrs)), ordinal)
