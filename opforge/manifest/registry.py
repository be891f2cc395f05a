"""Operations by name."""

import re
import threading
from dataclasses import replace
from weakref import WeakSet

from opforge.errors import ArgumentError, ArgumentTypeError, unknown_name
from opforge.families import BUILT_IN, is_built_in, yields
from opforge.generator import Family
from opforge.manifest.operation import Operation, give_up_name
from opforge.manifest.patterns import matches, split_patterns
from opforge.runtime.locks import freed_on_fork


class Manifest:
    """The built-in operations, and those of any family registered here. Nothing is compiled until it is called."""

    def __init__(self) -> None:
        self._families: dict[str, Family] = {family.kind: family for family in BUILT_IN}
        self._operations: dict[str, Operation] = {}
        self._unlisted: set[str] = set()
        self._lock = freed_on_fork(threading.RLock())
        # Listed now, since torch.compile can trace a look-up but not the listing.
        self._refresh()
        _MANIFESTS.add(self)

    def register(self, family: Family) -> None:
        if not isinstance(family, Family):
            raise ArgumentTypeError(f"family is {family!r}; pass an opforge.generator.Family")
        with self._lock:
            holder = self._families.get(family.kind)
            if holder and not yields(holder, family.kind):
                raise ArgumentError(f"the kind {family.kind!r} is already taken")
            taken = {name for name, held in self._refresh().items() if not yields(self._families[held.kind], name)}
            for name in (family.kind, *(definition.name for definition in family.definitions())):
                if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
                    raise ArgumentError(f"{name!r} cannot be a name; use lower-case letters, digits and underscores")
            for definition in family.definitions():
                if definition.name in taken:
                    raise ArgumentError(f"the operation name {definition.name!r} is already taken")
                taken.add(definition.name)
            if holder:
                self._rename(holder, f"opforge_{holder.kind}")
            self._families[family.kind] = family
            for definition in family.definitions():
                self._drop(definition.name)
                self._operations[definition.name] = Operation(family.kind, definition)

    def _rename(self, family: Family, kind: str) -> None:
        self._families[kind] = replace(family, kind=kind)
        for operation in self._operations.values():
            if operation.kind == family.kind:
                operation.kind = kind

    def _drop(self, name: str) -> None:
        if name in self._operations:
            give_up_name(self._operations.pop(name))
            self._unlisted.discard(name)

    def get(self, name: str) -> Operation:
        if not isinstance(name, str):
            raise ArgumentTypeError(f"name is {name!r}; pass a string")
        if name not in self._operations and name not in self._refresh():
            self._look_for_unlisted(name)
        if name not in self._operations:
            raise unknown_name("operation", name, self._operations)
        return self._operations[name]

    def find(self, patterns: str = "*") -> list[Operation]:
        """Those that match any of the comma-separated patterns. One that is not listed needs its whole name."""
        if not isinstance(patterns, str):
            raise ArgumentTypeError(f"patterns is {patterns!r}; pass a string, with commas between patterns")
        wanted = split_patterns(patterns)
        with self._lock:
            listed = [
                operation
                for name, operation in self._refresh().items()
                if matches(name, wanted) and name not in self._unlisted
            ]
            unlisted = [name for name in wanted if name in self._unlisted or self._look_for_unlisted(name)]
            return listed + [self._operations[name] for name in dict.fromkeys(unlisted)]

    def _look_for_unlisted(self, name: str) -> bool:
        with self._lock:
            for family in self._families.values():
                if family.find and name not in self._operations and (definition := family.find(name)):
                    self._operations[name] = Operation(family.kind, definition)
                    self._unlisted.add(name)
                    return True
            return False

    def _refresh(self) -> dict[str, Operation]:
        with self._lock:
            for family in self._families.values():
                for definition in family.definitions():
                    if definition.name not in self._operations:
                        self._operations[definition.name] = Operation(family.kind, definition)
            return self._operations

    def _relist(self, word: str) -> None:
        with self._lock:
            for name, operation in list(self._operations.items()):
                if f"_{word}_" in name and is_built_in(self._families[operation.kind]):
                    self._drop(name)
            self._refresh()


_MANIFESTS: WeakSet[Manifest] = WeakSet()
MANIFEST = Manifest()


def relist_operations(word: str) -> None:
    """For a word with a new meaning: every manifest looks up again the built-in operations that are named with it."""
    for manifest in list(_MANIFESTS):
        manifest._relist(word)


def families() -> dict[str, Family]:
    """The families behind `opforge.get` and the commands."""
    return MANIFEST._families
