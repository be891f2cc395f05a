"""The family contract: all that the manifest, the profiler and the commands know of a family."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opforge.errors import UnsupportedError
from opforge.generator.elements import ElementType
from opforge.generator.interval import Tolerance
from opforge.generator.operands import Input, Operands, Output, TeamOperand, Updated
from opforge.generator.parameters import Parameters
from opforge.generator.tensor import Tensor
from opforge.generator.tiler import TVTiler

LARGEST_CLUSTER = 8


@dataclass(frozen=True)
class Target:
    """The device that a choice or a plan is made for."""

    name: str
    arch: int
    multiprocessors: int
    l2_bytes: int
    most_blocks: int = 16
    """On one multiprocessor, however small they are. No supported GPU holds fewer than 16."""

    def keeps_in_l2(self, written_bytes: int) -> bool:
        """Whether streaming loads let this much output stay in L2. They gain up to 10% if so, and lose 5% if not."""
        return 4 * written_bytes < self.l2_bytes


@dataclass(frozen=True)
class Problem:
    """A checked call. A family subclasses it to carry what its plan needs."""

    tensors: Mapping[str, Tensor]
    """Each array that the kernels touch, by keyword. Outputs that the caller left out are allocated from this."""


@dataclass(frozen=True)
class DeclaredProblem(Problem):
    """For a family whose declaration makes all its checks."""

    values: Mapping[str, Any]
    """The scalars and options, by keyword."""


@dataclass(frozen=True)
class Entry:
    """One `__global__` function of a rendered file. It hands its parameters to the template's `function`."""

    name: str
    function: str
    parameters: Parameters
    threads: int
    waits: bool = False
    """It calls `wait_for_producer()` before touching memory, so it may be launched with pdl."""
    resident_blocks: int | None = None
    """Launch bounds' second argument. Without it, ptxas holds loads back to save registers."""
    ranks_along_x: bool = False
    """Blocks that differ in blockIdx.x are a team's ranks, which wait for one another."""
    cluster: int = 1
    """How many blocks run together, and may use common/cluster.cuh. More than one needs sm_90."""
    reads_early: tuple[str, ...] = ()
    """The problem's tensors that it may read before `wait_for_producer()`."""

    def __post_init__(self) -> None:
        if not 1 <= self.cluster <= LARGEST_CLUSTER:
            raise UnsupportedError(f"a cluster has 1 to {LARGEST_CLUSTER} blocks, not {self.cluster}")

    @property
    def cluster_axis(self) -> int:
        """A cluster lies along x, unless the ranks do."""
        return 1 if self.ranks_along_x else 0


@dataclass(frozen=True)
class Launch:
    entry: Entry
    grid: tuple[int, ...]
    arguments: Mapping[str, Any]
    shared_bytes: int = 0
    block: tuple[int, ...] = ()
    """The entry's threads in one dimension, if left out."""
    needs_resident: int = 0
    """Where blocks wait for one another: how many the grid counts on a multiprocessor holding at once."""
    twins: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For a tensor that it touches on other ranks too: the bytes from this rank's to each of theirs."""

    def __post_init__(self) -> None:
        if any(extent > limit for extent, limit in zip(self.grid, (2**31 - 1, 65535, 65535), strict=False)):
            raise UnsupportedError(f"the problem needs a grid of {self.grid} blocks, which is past CUDA's limit")
        axis, cluster = self.entry.cluster_axis, self.entry.cluster
        if cluster > 1 and self.dimensions[axis] % cluster:
            raise UnsupportedError(f"a grid's {'xy'[axis]} must be a multiple of its cluster's {cluster} blocks")

    @property
    def dimensions(self) -> tuple[int, ...]:
        """The grid's x, y and z, then the block's."""
        return (*self.grid, 1, 1)[:3] + (*(self.block or (self.entry.threads,)), 1, 1)[:3]


@dataclass(frozen=True)
class Plan:
    launches: Sequence[Launch]
    scratch_bytes: int = 0


class Choice(NamedTuple):
    configuration: Any
    reason: str


@dataclass(frozen=True)
class Flag:
    """A problem argument of the profiler: a flag, a test-list column and a CSV column."""

    name: str
    default: str
    help: str
    values: type[int] | type[float] | type[complex] | tuple[str, ...] = int
    aliases: tuple[str, ...] = ()


class Definition(ABC):
    """One operation, as its family describes it. Nothing here compiles, allocates or launches."""

    name: str
    description: str
    template: str | Path
    """A name under opforge/templates, or the path of the family's own file."""
    elements: Sequence[ElementType]
    """The types that the template uses; their headers are included."""
    configurations: Sequence[Any]
    """Hashable objects; `str()` of each is its lasting name."""
    core: bool = True
    """Whether commands take this operation when they are given no --kernels."""
    sampled: bool = True
    """Whether `check` takes it then. A family of many like operations can offer a sample that covers its code."""
    include_folders: Sequence[str] = ()
    lets_compiler_fuse: bool = False
    """Whether the compiler may turn a * b + c into an fma, which it might do in one configuration and not another."""
    bit_exact: bool = True
    """For a peer's kernel: whether it is held to the same reference as the operation's own."""

    @abstractmethod
    def entries(self, configuration: Any) -> Sequence[Entry]:
        """The kernels in this configuration's file. Each is compiled when a plan first names it."""

    def entry_named(self, configuration: Any, name: str) -> Entry | None:
        """A family with too many kernels to list may plan with others, which each get a file of their own."""
        return next((entry for entry in self.entries(configuration) if entry.name == name), None)

    @abstractmethod
    def tilers(self, configuration: Any) -> Mapping[str, TVTiler]:
        """The thread-value layouts that the template indexes with."""

    @cached_property
    def operands(self) -> Operands | None:
        """Its arguments. A family that declares none overrides `problem`, and any of the four lists that follow."""
        return None

    def problem(self, *args: Any, **keywords: Any) -> Any:
        """The checked call, from its arguments with a Tensor for each array."""
        if self.operands is None:
            raise NotImplementedError(f"{self.name} declares no operands, and has no problem() of its own")
        given = dict(zip(self.operands.signature.parameters, args, strict=False)) | keywords
        return self.make_problem(**self.operands.check(given))

    def make_problem(self, **operands: Any) -> Problem:
        """Makes the checks that the declaration cannot, and gives what the plan needs.

        Sizes and scalars may be recorded numbers (see recording.py) here, and in `refusal`, `choose` and `plan`.
        """
        tensors = {name: value for name, value in operands.items() if isinstance(value, Tensor)}
        return DeclaredProblem(tensors, {name: value for name, value in operands.items() if name not in tensors})

    def refusal(self, configuration: Any, problem: Any) -> str | None:
        """Why this configuration cannot run this problem, if it cannot."""
        return None

    def choose(self, problem: Any, target: Target) -> Choice:
        """The configuration to run when none is named or tuned."""
        for configuration in self.configurations:
            if self.refusal(configuration, problem) is None:
                return Choice(configuration, "it is the first that can run the problem")
        raise UnsupportedError(f"no configuration of {self.name} can run this problem")

    @abstractmethod
    def plan(self, configuration: Any, problem: Any, target: Target) -> Plan:
        """The launches for one problem."""

    def problem_class(self, problem: Any) -> str:
        """A name shared by the problems that one tuning result serves."""
        return " ".join(
            f"{name}:{'x'.join(size_class(extent) for extent in tensor.shape)}@{tensor.alignment}"
            for name, tensor in problem.tensors.items()
        )

    reference: Callable[..., Mapping[str, np.ndarray]]
    """A method that takes the call's inputs, as NumPy arrays and numbers, and gives each output by keyword."""

    def tolerance(
        self, inputs: Mapping[str, Any], expected: Mapping[str, np.ndarray], *, peer: bool
    ) -> Mapping[str, Tolerance]:
        """Per output, the Interval in which its elements may lie. An output left out must match bit for bit.

        A number or an array is looser: it is an error that is allowed on top of one whole step of the output's type.
        A `peer` is another library, which may round and order its arithmetic differently.
        """
        return {}

    example: Callable[..., Mapping[str, Any]]
    """A method that turns the values of the family's flags into a call's keywords, with a Tensor for each input."""

    def flag_values(self, problem: Any) -> Mapping[str, Any]:
        """The flags whose example comes nearest to a problem, for OPFORGE_RECORD. Any that it leaves out are defaults.

        Unless a family says more, they are the named extents that `example` has arguments for.
        """
        extents: dict[Any, int] = {}
        for operand in declared_operands(self) or ():
            if isinstance(operand, Input | Output | Updated) and operand.shape and operand.name in problem.tensors:
                extents |= zip(operand.shape, problem.tensors[operand.name].shape, strict=False)
        flags = inspect.signature(self.example).parameters if hasattr(self, "example") else ()
        return {name: extents[name] for name in flags if name in extents}

    @abstractmethod
    def check_calls(self) -> Iterable[Mapping[str, Any]]:
        """Small, awkward calls for `opforge check`. Every configuration must be able to run at least one."""

    def condition(self, name: str, values: np.ndarray, problem: Any) -> None:  # noqa: B027
        """Adjusts an input's random values in place, where they would make a poor test."""

    @cached_property
    def outputs(self) -> Sequence[str]:
        """The keywords of the arrays that are written and returned."""
        operands = declared_operands(self)
        return ("out",) if operands is None else tuple(operands.outputs)

    @cached_property
    def updated(self) -> Sequence[str]:
        """The keywords of the arrays that are read, then written."""
        return tuple(each.name for each in declared_operands(self) or () if isinstance(each, Updated | TeamOperand))

    @cached_property
    def in_place(self) -> Sequence[tuple[str, str]]:
        """(input, output) pairs that may be one and the same array."""
        outputs = [each for each in declared_operands(self) or () if isinstance(each, Output)]
        return tuple((output.may_be, output.name) for output in outputs if output.may_be)

    def in_place_for(self, problem: Any) -> Sequence[tuple[str, str]]:
        """Those that are safe in this problem."""
        return self.in_place

    @cached_property
    def per_rank(self) -> Sequence[str]:
        """The inputs that have a first axis of ranks when the call's team is local."""
        return tuple(each.name for each in declared_operands(self) or () if isinstance(each, Input) and each.per_rank)

    def writes(self, name: str) -> bool:
        return name in self.outputs or name in self.updated

    def flops(self, problem: Any) -> int:
        return sum(tensor.size for name, tensor in problem.tensors.items() if name not in self.outputs)

    def peer(self, provider: str) -> "Definition | Callable[..., None]":
        """Another library's version: a Definition of its kernel, or a function of a call's keywords."""
        raise UnsupportedError(f"{provider} has no counterpart of {self.name}")


def declared_operands(definition: Definition) -> Operands | None:
    """A family from before the declaration may use the name for something else."""
    return definition.operands if isinstance(definition.operands, Operands) else None


@dataclass(frozen=True)
class Family:
    kind: str
    flags: Sequence[Flag]
    definitions: Callable[[], Iterable[Definition]]
    headers: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    """Device code for users' own kernels: `opforge.device_header`'s names, and their files under templates/."""
    find: Callable[[str], Definition | None] | None = None
    """For a family with too many operations to list: the one of this name, if there is one."""


def size_class(extent: int) -> str:
    """The least of 1, 2, 3, 4, 6, 8, 12, 16, ... that is at least `extent`."""
    power = 1
    while power < extent:
        power *= 2
    return str(power * 3 // 4 if extent <= power * 3 // 4 else power)
