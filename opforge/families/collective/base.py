"""What all collectives share: the team's place in a call, the grid, and the choice of an algorithm."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from opforge.errors import ArgumentError
from opforge.families.collective.configurations import Eager, Exchange, Pattern, run_tiler
from opforge.families.modes import padded
from opforge.generator import Choice, Definition, Entry, Field, Launch, Plan, Problem, Target, Tensor, TVTiler
from opforge.generator.contract import size_class
from opforge.generator.elements import ElementType
from opforge.generator.recording import shown
from opforge.generator.team import INBOX_BYTES, MOST_RANKS, TeamMemory
from opforge.generator.tensor import WIDEST_ACCESS

TEAM_FIELDS = (
    Field.pointer("team", None, writable=True),
    *(Field.value(name, "s64") for name in ("first_member", "member_pitch", "runs", "inbox")),
    Field.value("member_offsets", "s64", MOST_RANKS),
    *(Field.value(name, "s32") for name in ("first_rank", "ranks")),
    Field.value("call", "u32"),
)
# One-shot has each rank read every other's data, and saves a trip to memory. That pays up to this many bytes read.
_MOST_ONE_SHOT_BYTES = 1 << 20
# The largest prime below 2^30, and a multiplier far from any small fraction of it.
_TAG_MODULUS, _TAG_MULTIPLIER = 2**30 - 35, 663_608_921


@dataclass(frozen=True)
class CollectiveProblem(Problem):
    team: TeamMemory
    action: str
    shape: tuple[int, ...]
    """On one rank. With `action`, it is all that the ranks must have in common."""
    pitches: Mapping[str, int]
    """In a local team's arrays, from one rank's elements to the next's."""

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def agreement(self) -> str:
        return f"{self.action} of shape {self.shape}"


def one_rank(name: str, tensor: Any, team: TeamMemory, pitches: dict[str, int]) -> Any:
    """One rank's share of an argument; its pitch goes into `pitches`."""
    pitches[f"{name}_pitch"] = 0
    if team.rank is not None or not isinstance(tensor, Tensor):
        return tensor
    if tensor.shape[:1] != (team.ranks,):
        raise ArgumentError(
            f"{name} has shape {tensor.shape}; a local team's has a first axis of its {team.ranks} ranks"
        )
    pitches[f"{name}_pitch"] = pitch = tensor.strides[0]
    alignment = tensor.alignment
    while pitch * tensor.element.size % alignment:
        alignment //= 2
    return Tensor(tensor.element, tensor.shape[1:], tensor.strides[1:], alignment)


def on_every_rank(tensor: Tensor, team: TeamMemory) -> Tensor:
    return tensor if team.rank is not None else Tensor.dense(tensor.element, (team.ranks, *tensor.shape))


def reads_too_much_in_one_shot(bytes_sent: int, team: TeamMemory) -> bool:
    return bytes_sent * team.ranks > _MOST_ONE_SHOT_BYTES and team.ranks > 2


class OnTeam(Definition):
    """A kernel whose blocks wait for their twins on the other ranks."""

    resident_eager_threads = 512
    shelf_threads = Eager.threads

    def flops(self, problem: CollectiveProblem) -> int:
        return problem.elements * problem.team.ranks

    def _entry(self, entry: Entry, configuration: Pattern, function: str = "collective") -> Entry:
        resident = self._launch_bound(configuration)
        return replace(entry, function=function, waits=True, resident_blocks=resident, ranks_along_x=True)

    def _launch_bound(self, configuration: Pattern) -> int:
        """The blocks that a multiprocessor's registers must suffice for."""
        return (self.resident_eager_threads if configuration.eager else 512) // configuration.threads

    def _resident_blocks(self, configuration: Pattern, target: Target) -> int:
        """On a multiprocessor, which has one barrier or more for each block that it can hold (cuda_occupancy.h)."""
        return min(self._launch_bound(configuration), target.most_blocks // configuration.barriers)

    def _blocks_for_data(self, configuration: Pattern, team: TeamMemory, target: Target) -> int:
        """Those that are sure to run at once, on one rank."""
        resident = _share_of_gpu(team, self._resident_blocks(configuration, target), target)
        return resident - configuration.roll_call_blocks

    def _launch(
        self,
        entry: Entry,
        configuration: Pattern,
        problem: CollectiveProblem,
        target: Target,
        arguments: Mapping[str, Any],
        runs: int,
        blocks: int,
    ) -> Launch:
        team = problem.team
        own = {
            "team": "team",
            "runs": runs,
            "inbox": team.inboxes_offset + configuration.two_shot * INBOX_BYTES,
            "first_rank": team.rank or 0,
            "ranks": team.ranks,
            "first_member": team.offsets[team.rank or 0],
            "member_pitch": team.offsets[1] if team.rank is None else 0,
            "member_offsets": padded(team.offsets, MOST_RANKS),
            "call": _tag(problem, configuration, blocks),
        }
        grid = (team.ranks if team.rank is None else 1, blocks)
        resident = self._resident_blocks(configuration, target)
        return Launch(entry, grid, {**arguments, **own, **problem.pitches}, needs_resident=resident)


class Collective(OnTeam):
    """One that goes through its elements in runs, with no regard for rows."""

    element: ElementType
    """The type that crosses ranks."""
    operator: str | None = "sum"
    slots_per_run = 1

    def tilers(self, configuration: Exchange) -> Mapping[str, TVTiler]:
        return {"run": run_tiler(configuration.threads, WIDEST_ACCESS // self.element.size)}

    def choose(self, problem: CollectiveProblem, target: Target) -> Choice:
        """By nothing that could differ between ranks."""
        # A second piece costs about as much as the barriers that an eager configuration spares.
        for eager in (c for c in self.configurations if c.eager):
            if self._runs(eager, problem) * self.slots_per_run <= self._room(eager, problem.team, target):
                return Choice(eager, "the data goes through its inbox in one piece")
        team, sent = problem.team, problem.elements * self.slots_per_run * self.element.size
        two_shot = reads_too_much_in_one_shot(sent, team)
        chosen = min(self.configurations, key=lambda c: (c.eager, c.two_shot != two_shot))
        return Choice(chosen, f"each of {team.ranks} ranks would read {shown(sent * team.ranks):,} bytes in one shot")

    def problem_class(self, problem: CollectiveProblem) -> str:
        return f"ranks={problem.team.ranks} per_gpu={problem.team.sharers} elements<={size_class(problem.elements)}"

    def flag_values(self, problem: CollectiveProblem) -> Mapping[str, Any]:
        *rows, n = (1, *problem.shape)
        return {"ranks": problem.team.ranks, "m": prod(rows), "n": n}

    def _runs(self, configuration: Exchange, problem: CollectiveProblem) -> int:
        return -(-problem.elements // self.tilers(configuration)["run"].shape[0])

    def _room(self, configuration: Exchange, team: TeamMemory, target: Target) -> int:
        """The most blocks that a rank can give to data."""
        return min(self._blocks_for_data(configuration, team, target), configuration.most_blocks(team))

    def _plan(
        self,
        entry: Entry,
        configuration: Exchange,
        problem: CollectiveProblem,
        target: Target,
        arguments: Mapping[str, Any],
    ) -> Plan:
        runs = self._runs(configuration, problem)
        blocks = configuration.roll_call_blocks + max(1, min(runs, self._room(configuration, problem.team, target)))
        return Plan([self._launch(entry, configuration, problem, target, arguments, runs, blocks)])


def _tag(problem: CollectiveProblem, configuration: Pattern, blocks: int) -> int:
    """What ranks compare, to find that they disagree. It is arithmetic on the sizes, so that a trace can follow it."""
    tag = zlib.crc32(f"{problem.action} {configuration} {len(problem.shape)}".encode())
    for size in (*problem.shape, blocks):
        tag = tag * _TAG_MULTIPLIER + size
    # The eager kernels count their exchanges in the two low bits, and 0 marks an empty inbox.
    return 4 * (tag % _TAG_MODULUS) + 5


def _share_of_gpu(team: TeamMemory, resident_blocks: int, target: Target) -> int:
    """A block waits for its twins on the other ranks, so a rank's blocks must all fit on its GPU at once."""
    fitting = target.multiprocessors * resident_blocks
    if team.rank is None:
        return fitting // team.ranks
    if team.sharers == 1:
        return fitting // 2  # Room for another team's kernel, or NCCL's.
    # A late rank may first have another kernel to run, and one that splits L1 otherwise needs an idle multiprocessor.
    return target.multiprocessors // (2 * team.sharers)
