"""Prints the lines that recognise a call of one form, and read its key and its variables (see trace.py)."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from opforge.generator import element_type
from opforge.generator.contract import declared_operands
from opforge.generator.scalars import number
from opforge.manifest.call import Argument, Call
from opforge.runtime.libraries.base import Library


@dataclass
class _Arrays:
    """A call's arrays of one library, and the tests that the library's quick one can stand for."""

    names: list[str] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    shapes: list[list[int | None]] = field(default_factory=list)
    strides: list[list[int | None]] = field(default_factory=list)
    tests: list[str] = field(default_factory=list)


class Reading:
    def __init__(
        self, call: Call, varying_sizes: frozenset[str], settings: Sequence[Callable[[], Any]], is_bound: bool
    ) -> None:
        self.call = call
        self.scope: dict[str, Any] = {"number": number}
        self.varying = sorted(varying_sizes)
        self.variables: list[str] = []
        self._is_bound = is_bound
        self._arrays: dict[Library, _Arrays] = {}
        self._tests: list[str] = []
        self._reads: list[str] = []
        self._refusals: list[str] = []
        self._key = [f"{self._constant(setting)}()" for setting in settings]
        for index, argument in enumerate(call.arguments):
            if argument.array:
                self._add_array(index, argument.value, argument.array.library)
            elif argument.value is None:
                self._tests.append(f"v{index} is None")
            else:
                self._tests.append(f"type(v{index}) is {self._constant(type(argument.value))}")
                (self._add_scalar if argument.scalar else self._add_option)(index, argument)
        self._add_holdings()
        self.variables += self.varying

    def lines(self) -> list[str]:
        positional = self.call.positional_count
        named = list(enumerate(self.call.arguments))[positional:]
        tests = self._tests + [self._array_test(library, arrays) for library, arrays in self._arrays.items()]
        reading = [
            f"if len(keywords) != {len(named)}: return None",
            f"[{', '.join(f'v{index}' for index in range(positional))}] = args",
            *(f"v{index} = keywords[{self._constant(argument.name)}]" for index, argument in named),
            f"if not ({' and '.join(tests)}): return None",
            *self._reads,
            f"if {' or '.join(dict.fromkeys(self._refusals)) or False}: return None",
            f"key = ({''.join(f'{part}, ' for part in self._key)})",
        ]
        # Such as another keyword or rank, or a scalar out of range. If the call is wrong, tracing it will say how.
        return ["try:", *(f"    {line}" for line in reading), "except Exception: return None"]

    def _array_test(self, library: Library, arrays: _Arrays) -> str:
        one_by_one = " and ".join(dict.fromkeys(arrays.tests))
        likeness = library.likeness(arrays.values, arrays.shapes, arrays.strides)
        return f"({self._constant(likeness)}({', '.join(arrays.names)}) or {one_by_one})" if likeness else one_by_one

    def _add_array(self, index: int, value: Any, library: Library) -> None:
        name, address = f"v{index}", f"a{index}"
        self.scope |= library.scope
        self.variables += [name, address]
        arrays = self._arrays.setdefault(library, _Arrays())
        arrays.names.append(name)
        arrays.values.append(value)
        arrays.tests.append(f"type({name}) is {self._constant(type(value))}")
        for trait in library.traits(value):
            arrays.tests.append(f"{trait.format(x=name)} == {self._constant(library.evaluate(trait, value))}")
        for letter, expression, fixed in (("n", library.shape, arrays.shapes), ("s", library.strides, arrays.strides)):
            sizes = {f"{letter}{index}_{axis}": size for axis, size in enumerate(library.evaluate(expression, value))}
            fixed.append(self._add_sizes(expression.format(x=name), sizes, arrays.tests))
        self._reads.append(f"{address} = {library.address.format(x=name)}")
        self._key.append(address if self._is_bound else f"{address} & 15")
        for refusal in library.refusals(value):
            condition = f"({refusal.condition.format(x=name, address=address)})"
            if refusal.is_seen_by_likeness:
                arrays.tests.append(f"not {condition}")
            elif not refusal.is_fixed:
                self._refusals.append(condition)

    def _add_holdings(self) -> None:
        arrays = {index: argument.array for index, argument in enumerate(self.call.arguments) if argument.array}
        addresses = ", ".join(f"a{index}" for index in arrays)
        for index, array in arrays.items():
            if array.library.holdings:
                self._key.append(array.library.holdings.format(x=f"v{index}", addresses=addresses))

    def _add_sizes(self, expression: str, sizes: dict[str, int], tests: list[str]) -> list[int | None]:
        """Gives those that every call of this form has, and None for the others."""
        if declared_operands(self.call.definition) is None:
            self._key.append(expression)
            return [None] * len(sizes)
        fixed = [None if name in self.varying else size for name, size in sizes.items()]
        if None in fixed:
            self._reads.append(f"[{', '.join(sizes)}] = {expression}")
            tests += [f"{expression}[{axis}] == {size}" for axis, size in enumerate(fixed) if size is not None]
        else:
            tests.append(f"{expression} == {tuple(fixed)}")
        return fixed

    def _add_scalar(self, index: int, argument: Argument) -> None:
        assert argument.scalar
        element = element_type(argument.scalar.element)
        conversion = f"number({self._constant(argument.name)}, v{index}, {self._constant(element)})"
        first = self._constant(number(argument.name, argument.value, element))
        self._reads.append(f"x{index} = {first} if v{index} is {self._constant(argument.value)} else {conversion}")
        self.varying.append(f"x{index}")

    def _add_option(self, index: int, argument: Argument) -> None:
        if type(argument.value) in (str, int, bool):
            self._key.append(f"v{index}")
            return
        # Equal values may differ, as (1,) and (True,) or 0.0 and -0.0 do, and a list may change between calls.
        text = f"repr(v{index})"
        with suppress(TypeError):
            hash(argument.value)
            is_first = f"v{index} is {self._constant(argument.value)}"
            text = f"({self._constant(repr(argument.value))} if {is_first} else {text})"
        self._key.append(text)

    def _constant(self, value: Any) -> str:
        name = f"k{len(self.scope)}"
        self.scope[name] = value
        return name
