"""An operation as users hold it."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from opforge.generator import Definition, render
from opforge.manifest import bound, call
from opforge.manifest.dispatch import Dispatcher
from opforge.manifest.tracers import dynamo_is_tracing

OPERATIONS: dict[str, "Operation"] = {}
"""One for each definition, by a key that a compiled graph can hold."""


class Operation:
    """Call it with its family's arguments, and optionally `config=`, `stream=` and `pdl=`."""

    _result_class: Any

    def __init__(self, kind: str, definition: Definition) -> None:
        self.name = definition.name
        self.kind = kind
        self.configurations = tuple(definition.configurations)
        self._definition = definition
        self._dispatcher = Dispatcher(definition)
        self._take_key(self.name)

    def _take_key(self, first_choice: str) -> None:
        self._key = first_choice
        while OPERATIONS.setdefault(self._key, self)._definition is not self._definition:
            self._key += "'"  # Another manifest has an operation of its own by this name.

    def __repr__(self) -> str:
        return f"<opforge operation {self.name}>"

    def __deepcopy__(self, memo: object) -> "Operation":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return operation_by_key, (self.name,)

    def __call__(self, *args: Any, stream: Any = None, **keywords: Any) -> Any:
        if dynamo_is_tracing():
            from opforge.torch import compiled_call

            return compiled_call(self._key, args, keywords, stream)
        return self._dispatcher.call(args, keywords, stream)

    def bind(self, *args: Any, stream: Any = None, **keywords: Any) -> Callable[[], Any]:
        """Checks, compiles and allocates now. The result launches on these arrays, and returns what a call would."""
        return bound.bind(self._dispatcher, args, keywords, stream)

    def source(self, config: Any = None) -> str:
        """The CUDA text of a configuration, by default the first."""
        configuration = self.configurations[0] if config is None else named_configuration(self, config)
        return render.render(self._definition, configuration)


def give_up_name(operation: Operation) -> None:
    """Leaves the name to a successor, which pickles and exported programs then find. The operation keeps working."""
    holder = OPERATIONS.get(operation.name)
    if holder and holder._definition is operation._definition:
        del OPERATIONS[operation.name]
    operation._take_key(operation.name + "'")


def operation_by_key(key: str) -> Operation:
    return OPERATIONS.get(key) or import_module("opforge").get(key)


_by_name = operation_by_key  # Pickles of release 0.1 call it so.


def operation_of(definition: Definition) -> Operation:
    """The manifest's, or a new one for a definition that none lists, such as a peer's kernel."""
    key = definition.name
    while key in OPERATIONS and OPERATIONS[key]._definition is not definition:
        key += "'"
    return OPERATIONS.get(key) or Operation("", definition)


def definition_of(operation: Operation) -> Definition:
    return operation._definition


def named_configuration(operation: Operation, config: Any) -> Any:
    return call.named_configuration(operation._definition, config)
