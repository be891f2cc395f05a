"""All-reduce, reduce and all-gather, under the family contract."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from opforge.errors import ArgumentTypeError, unknown_name
from opforge.families.collective.base import TEAM_FIELDS, Collective
from opforge.families.collective.configurations import EXCHANGES, Exchange, WithBarriers
from opforge.families.collective.heap import HOLDINGS, example_team, reaching_twins, twins
from opforge.families.collective.problem import PlainProblem, make_problem, operands
from opforge.families.modes import mode_arguments, mode_fields, padded
from opforge.generator import Choice, Entry, Field, Operands, Parameters, Plan, Target, Tensor, element_type
from opforge.generator.boxes import boxes
from opforge.generator.elements import ElementType
from opforge.generator.team import MOST_RANKS, TeamMemory

_TYPES = ("bf16", "f16", "f32")
_OPERATORS = ("sum", "max", "min")
_ARRAYS = ("x", "out")


def operation_name(dtype: Any, output: None, pattern: str, operator: Any) -> str:
    """The operation that a team's method of this name runs."""
    if (element := element_type(dtype, "x")).name not in _TYPES:
        raise ArgumentTypeError(f"x holds {element}; {pattern} takes {', '.join(_TYPES)}")
    if pattern != "allgather" and operator not in _OPERATORS:
        raise unknown_name("operator", operator, _OPERATORS)
    return f"tile_{f'{operator}_' if operator else ''}{pattern}_{element}"


class Plain(Collective):
    template = "collective.cu.j2"

    def __init__(self, element: ElementType, pattern: str, operator: str | None) -> None:
        self.element, self.pattern, self.operator = element, pattern, operator
        self.name, self.elements = operation_name(element, None, pattern, operator), (element,)
        self.core = element.name == "bf16" and operator in ("sum", None)
        self.configurations = tuple(c for c in EXCHANGES if operator or not c.two_shot)
        receiver = "the root's" if pattern == "reduce" else "each rank's"
        self.description = f"{receiver} out = {f'the {operator} of' if operator else 'side by side,'} all ranks' x"

    @cached_property
    def operands(self) -> Operands:
        return operands(self.pattern, self.element)

    def make_problem(self, **given: Any) -> PlainProblem:
        return make_problem(self.name, self.pattern, **given)

    @cache  # noqa: B019  Definitions last as long as the process.
    def entries(self, configuration: Exchange) -> Sequence[Entry]:
        kinds = [("collective", True), ("collective", False)]
        if not configuration.eager:
            kinds += [("from_heap", True), ("from_heap", False)]
            if configuration.two_shot and self.pattern == "allreduce":
                kinds.append(("within_heap", True))
        return [self._entry_for(configuration, function, is_dense) for function, is_dense in kinds]

    @cache  # noqa: B019
    def _entry_for(self, configuration: Exchange, function: str, is_dense: bool) -> Entry:
        uses_heap = function != "collective"
        layout = "dense" if is_dense else "strided"
        name = f"{layout}_{function}" if uses_heap else layout
        entry = Entry(name, function, _parameters(self.element, is_dense, uses_heap), configuration.threads)
        return self._entry(entry, configuration, function)

    def choose(self, problem: Any, target: Target) -> Choice:
        choice = super().choose(problem, target)
        if "out" in problem.in_heap and not choice.configuration.eager:
            return Choice(WithBarriers("block", two_shot=True), "x and out are in the heap, so each byte moves once")
        return choice

    def plan(self, configuration: Exchange, problem: PlainProblem, target: Target) -> Plan:
        arguments = {
            "elements": problem.elements,
            "root": problem.root,
            "tile_offsets": padded(problem.tile_offsets, MOST_RANKS),
        }
        for name in _ARRAYS:
            arguments |= {
                name: name,
                f"{name}_packs": problem.packs(name),
                **mode_arguments(name, problem.modes(name), name),
            }
        function = _function(configuration, problem)
        entry = self._entry_for(configuration, function, all(map(problem.is_dense, _ARRAYS)))
        if function == "collective":
            return self._plan(entry, configuration, problem, target, arguments)
        return self._plan_in_heap(entry, configuration, problem, target, arguments)

    def _plan_in_heap(
        self, entry: Entry, configuration: Any, problem: PlainProblem, target: Target, arguments: Mapping[str, Any]
    ) -> Plan:
        team, runs = problem.team, self._runs(configuration, problem)
        is_within = entry.function == "within_heap"
        if configuration.two_shot and not is_within:
            room = self._room(configuration, team, target)
        else:
            room = min(self._blocks_for_data(configuration, team, target), configuration.most_blocks_with_flags)
        own_runs = -(-runs // team.ranks) if is_within else runs
        to_twins = {f"{name}_twins": twins(team, self.element, problem.pitches[f"{name}_pitch"]) for name in _ARRAYS}
        blocks = max(1, min(own_runs, room))
        launch = self._launch(entry, configuration, problem, target, {**arguments, **to_twins}, runs, blocks)
        return Plan([reaching_twins(launch, team, _ARRAYS if is_within else ["x"])])

    def problem_class(self, problem: Any) -> str:
        in_heap = f" heap={HOLDINGS[len(problem.in_heap)]}" if problem.in_heap else ""
        return super().problem_class(problem) + in_heap

    def flag_values(self, problem: Any) -> Mapping[str, Any]:
        in_heap = {"heap": HOLDINGS[len(problem.in_heap)]} if problem.in_heap else {}
        return {**super().flag_values(problem), **in_heap}

    @np.errstate(all="ignore")
    def reference(self, x: np.ndarray, **others: Any) -> Mapping[str, np.ndarray]:
        """For a local team, and an all-gather's default shape."""
        if self.operator is None:
            merged = np.concatenate([np.atleast_1d(each) for each in x])
        else:
            merged = np.empty(x.shape[1:], x.dtype)
            for box in boxes(merged.shape):
                merged[box] = _merged(self.operator, x[:, *box].astype(np.float32))
        return {"out": merged if self.pattern == "reduce" else np.broadcast_to(merged, (len(x), *merged.shape))}

    def example(self, ranks: int, m: int, n: int, partitions: int = 0, heap: str = "none") -> dict[str, Any]:
        if heap == "both" and self.pattern == "reduce":
            heap = "x"  # Only the root has an out.
        call = {"x": Tensor.dense(self.element, (ranks, m, n)), "team": example_team(ranks, heap)}
        return call | ({"root": ranks - 1} if self.pattern == "reduce" else {})

    def check_calls(self) -> Iterator[Mapping[str, Any]]:
        for sizes in ((2, 0, 8), (8, 2, 24), (4, 3, 705)):
            yield self.example(*sizes)
        # A buffer for one block, which takes two pieces.
        yield self.example(3, 5, 4000) | {"team": TeamMemory.local(3, WithBarriers.block_bytes)}
        yield self.example(2, 5, 16) | {"x": Tensor(self.element, (2, 5, 16), (-160, 32, 1))}
        yield self.example(3, 5, 7) | {"x": Tensor(self.element, (3, 5, 7), (1, -3, 20), self.element.size)}
        for heap in ("x", "both"):
            yield self.example(8, 3, 1000, heap=heap)
        yield self.example(3, 5, 4000) | {"team": TeamMemory.local(3, WithBarriers.block_bytes).as_if_holding(["x"])}
        call = self.example(2, 5, 16, heap="both")
        yield call | {"out": _every_other_element(self.problem(**call).tensors["out"])}


def _every_other_element(tensor: Tensor) -> Tensor:
    return replace(tensor, strides=tuple(2 * stride for stride in tensor.strides))


def _function(configuration: Exchange, problem: PlainProblem) -> str:
    """The template's, for these arrays. An eager kernel copies nothing, wherever they lie."""
    in_heap = problem.in_heap
    if configuration.eager or not in_heap:
        return "collective"
    if configuration.two_shot:
        return "within_heap" if "out" in in_heap else "from_heap"
    # In one shot, a rank would overwrite its x while the others still read it.
    return "collective" if in_heap.get("out") == in_heap["x"] else "from_heap"


def _merged(operator: str, ranks: np.ndarray) -> np.ndarray:
    """In the order of the ranks."""
    merged = ranks[0] + np.float32(0 if operator == "sum" else -0.0)
    for each in ranks[1:]:
        if operator == "sum":
            merged += each
        else:
            beats = each > merged if operator == "max" else each < merged
            merged = np.where(beats | np.isnan(each), each, merged)
    return merged


@cache
def _parameters(element: ElementType, is_dense: bool, uses_heap: bool) -> Parameters:
    fields = [
        *TEAM_FIELDS,
        *(Field.value(name, "bool") for name in ("x_packs", "out_packs")),
        Field.pointer("x", element),
        Field.pointer("out", element, writable=True),
        *(Field.value(name, "s64") for name in ("elements", "x_pitch", "out_pitch")),
        Field.value("tile_offsets", "s64", MOST_RANKS),
        Field.value("root", "s32"),
    ]
    if not is_dense:
        fields += mode_fields("x") + mode_fields("out")
    if uses_heap:
        fields += [Field.value(f"{name}_twins", "s64", MOST_RANKS) for name in _ARRAYS]
    name = ("Dense" if is_dense else "Strided") + ("InHeap" if uses_heap else "")
    return Parameters(name, fields, {"kDense": is_dense})


@cache
def definitions() -> Sequence[Plain]:
    kinds = [
        *((pattern, operator) for pattern in ("allreduce", "reduce") for operator in _OPERATORS),
        ("allgather", None),
    ]
    return [Plain(element_type(name), *kind) for kind in kinds for name in _TYPES]
