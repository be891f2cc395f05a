"""Calls that differ only in sizes, addresses and values: the function that reads one, and the plans that serve them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from opforge.manifest.call import Call
from opforge.manifest.printing import PrintedPlan, define
from opforge.manifest.reading import Reading


def identity(call: Call) -> Hashable:
    """Equal for calls of the same form."""
    arguments = []
    for name, value, array, _ in call.arguments:
        traits = [array.library.evaluate(trait, value) for trait in array.library.traits(value)] if array else []
        arguments.append((name, type(value), array and len(array.tensor.shape), *traits))
    return call.positional_count, *arguments


def sizes_of(call: Call) -> dict[str, int]:
    """Each extent and stride as its library gives it, by variable."""
    sizes: dict[str, int] = {}
    for index, (_, value, array, _) in enumerate(call.arguments):
        if array:
            for letter, expression in (("n", array.library.shape), ("s", array.library.strides)):
                read = array.library.evaluate(expression, value)
                sizes |= {f"{letter}{index}_{axis}": size for axis, size in enumerate(read)}
    return sizes


class Form:
    """Plans lie under a key of the call's options and alignments, the latest used first.

    `settings` are functions of no arguments whose results join the key.
    """

    def __init__(
        self,
        call: Call,
        varying_sizes: frozenset[str] = frozenset(),
        settings: Sequence[Callable[[], Hashable]] = (),
        *,
        is_bound: bool = False,
    ) -> None:
        self.keywords = tuple(argument.name for argument in call.arguments[call.positional_count :])
        self.first_sizes = sizes_of(call)
        self.varying_sizes = varying_sizes
        self.plans: dict[Hashable, tuple[PrintedPlan, ...]] = {}
        reading = Reading(call, varying_sizes, settings, is_bound)
        self.varying = reading.varying
        self.variables = reading.variables
        lines = reading.lines()
        scope = reading.scope | {"plans_by_key": self.plans, "try_older_plans": _try_older_plans}
        variables = ", ".join(self.variables)

        self.read = define("read", ["args", "keywords"], [*lines, f"return key, ({variables},)"], scope)
        """The key and the variables' values, or None if the call is of another form or must be refused."""

        running = [
            "plans = plans_by_key.get(key)",
            "if plans is None: return None",
            f"result = plans[0]({variables}, stream)",
            "if result is not None: return result",
            f"return try_older_plans(plans_by_key, key, plans, ({variables}, stream))",
        ]
        self.run = define("run", ["args", "keywords", "stream"], [*lines, *running], scope)
        """The call's result; or None, as for `read`, or if no plan serves it."""

    def sizes_that_vary(self, call: Call) -> frozenset[str]:
        changed = {name for name, size in sizes_of(call).items() if size != self.first_sizes[name]}
        return self.varying_sizes | changed

    def add(self, key: Hashable, plan: PrintedPlan) -> None:
        self.plans[key] = (plan, *self.plans.get(key, ()))

    def remove(self, key: Hashable, plan: PrintedPlan) -> None:
        if others := tuple(each for each in self.plans.get(key, ()) if each is not plan):
            self.plans[key] = others
        else:
            self.plans.pop(key, None)


def _try_older_plans(plans_by_key: Any, key: Hashable, plans: tuple[PrintedPlan, ...], values: Any) -> Any:
    for place in range(1, len(plans)):
        result = plans[place](*values)
        if result is not None:
            plans_by_key[key] = (plans[place], *plans[:place], *plans[place + 1 :])
            return result
    return None
