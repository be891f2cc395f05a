"""What a configuration takes of a team's memory. None of it depends on a layout, in which ranks may differ."""

from dataclasses import dataclass

from opforge.families.collective.configurations import Eager, shelves
from opforge.families.collective.epilogue.configurations import RowExchange
from opforge.families.collective.epilogue.problem import RowsProblem
from opforge.families.stages.twin import GROUP
from opforge.generator.team import BUFFER_OFFSET, MOST_GROUPS
from opforge.generator.tensor import WIDEST_ACCESS

# The flags leave this much of their part of a team's memory free.
DESK_BYTES = 256 << 10
DESK_OFFSET = BUFFER_OFFSET - DESK_BYTES
# Between two barriers, a thread exchanges as many elements as one of the plain bf16 all-reduce does.
_GROUPS_IN_A_PIECE = 8
_SUMS_BYTES = 4 * GROUP


@dataclass(frozen=True)
class Room:
    configuration: RowExchange
    problem: RowsProblem

    @property
    def runs(self) -> int:
        """A run is what a block finishes at once: its rows, or one tile of them."""
        tiling = self.configuration.tiling
        down = -(-self.problem.own.rows.count // tiling.rows_per_block)
        return down if tiling.owns_row else down * self._tiles_across

    @property
    def slots(self) -> int:
        """Those of each thread in the buffer, one for each word."""
        return 0 if self.configuration.eager else self._runs_in_a_piece * self._words(self._groups_in_a_run)

    @property
    def annex(self) -> int:
        """How many shelves further on the second letter of a 16-bit word's sums goes."""
        return shelves(self.problem.team) // 2

    @property
    def most_crews(self) -> int:
        """How many the memory has room for at once. A crew is most often one block, and may be a cluster."""
        configuration, team = self.configuration, self.problem.team
        if not configuration.eager:
            return min(team.buffer_bytes // (self._runs_in_a_piece * self._run_bytes), MOST_GROUPS)
        turns = shelves(team)
        if configuration.two_shot:
            turns = team.ranks * (self.annex if self.problem.sent.size == 2 else turns)
        threads = configuration.tiling.blocks * configuration.threads
        return turns // (threads // Eager.threads * self._words(self._groups_in_a_run))

    def refusal(self) -> str | None:
        configuration, tiling = self.configuration, self.configuration.tiling
        if tiling.owns_row and not tiling.loops and self.problem.own.rows.width > tiling.columns:
            return f"it holds rows of up to {tiling.columns} elements"
        if self.most_crews < 1:
            return f"a row does not fit in the team's {'inbox' if configuration.eager else 'buffer'}"
        if configuration.crew > 1 and self.runs > DESK_BYTES // self._run_bytes:
            return f"its crews hand on up to {DESK_BYTES // self._run_bytes} rows"
        return None

    @property
    def _tiles_across(self) -> int:
        return max(1, -(-self.problem.own.rows.width // self.configuration.tiling.columns))

    @property
    def _groups_in_a_run(self) -> int:
        """Those that a thread must exchange together."""
        if self.configuration.repeats:
            return self.problem.halves
        tiling = self.configuration.tiling
        return tiling.groups * self.problem.halves * (self._tiles_across if tiling.loops else 1)

    @property
    def _run_bytes(self) -> int:
        return self.configuration.threads * self._groups_in_a_run * _SUMS_BYTES

    @property
    def _runs_in_a_piece(self) -> int:
        if self.configuration.tiling.loops:
            return 1
        fitting = self.problem.team.buffer_bytes // self._run_bytes
        return max(1, min(_GROUPS_IN_A_PIECE // self._groups_in_a_run, fitting))

    def _words(self, groups: int) -> int:
        return groups * (GROUP * self.problem.sent.size // WIDEST_ACCESS)
