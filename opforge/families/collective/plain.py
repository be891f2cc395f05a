"""All-reduce, reduce and all-gather, under the family contract."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np

from opforge.errors import ArgumentTypeError, unknown_name
from opforge.families.collective.base import TEAM_FIELDS, Collective
from opforge.families.collective.configurations import EXCHANGES, Exchange, WithBarriers
from opforge.families.collective.problem import PlainProblem, make_problem, operands
from opforge.families.modes import mode_arguments, mode_fields, padded
from opforge.generator import Entry, Field, Operands, Parameters, Plan, Target, Tensor, element_type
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

    def entries(self, configuration: Exchange) -> Sequence[Entry]:
        listed = _parameters(self.element)
        return [self._entry(Entry(p.name.lower(), "", p, configuration.threads), configuration) for p in listed]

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
        dense = all(problem.packs(name) and len(problem.modes(name)) == 1 for name in _ARRAYS)
        return self._plan(self.entries(configuration)[not dense], configuration, problem, target, arguments)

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

    def example(self, ranks: int, m: int, n: int, partitions: int = 0) -> dict[str, Any]:
        call = {"x": Tensor.dense(self.element, (ranks, m, n)), "team": TeamMemory.local(ranks)}
        return call | ({"root": ranks - 1} if self.pattern == "reduce" else {})

    def check_calls(self) -> Iterator[Mapping[str, Any]]:
        for sizes in ((2, 0, 8), (8, 2, 24), (4, 3, 705)):
            yield self.example(*sizes)
        # A buffer for one block, which takes two pieces.
        yield self.example(3, 5, 4000) | {"team": TeamMemory.local(3, WithBarriers.block_bytes)}
        yield self.example(2, 5, 16) | {"x": Tensor(self.element, (2, 5, 16), (-160, 32, 1))}
        yield self.example(3, 5, 7) | {"x": Tensor(self.element, (3, 5, 7), (1, -3, 20), self.element.size)}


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
def _parameters(element: ElementType) -> list[Parameters]:
    fields = [
        *TEAM_FIELDS,
        *(Field.value(name, "bool") for name in ("x_packs", "out_packs")),
        Field.pointer("x", element),
        Field.pointer("out", element, writable=True),
        *(Field.value(name, "s64") for name in ("elements", "x_pitch", "out_pitch")),
        Field.value("tile_offsets", "s64", MOST_RANKS),
        Field.value("root", "s32"),
    ]
    strided = fields + mode_fields("x") + mode_fields("out")
    return [Parameters("Dense", fields, {"kDense": True}), Parameters("Strided", strided, {"kDense": False})]


@cache
def definitions() -> Sequence[Plain]:
    kinds = [
        *((pattern, operator) for pattern in ("allreduce", "reduce") for operator in _OPERATORS),
        ("allgather", None),
    ]
    return [Plain(element_type(name), *kind) for kind in kinds for name in _TYPES]
