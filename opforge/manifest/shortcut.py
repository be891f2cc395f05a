"""Recognises a repeated call in straight-line code.

Looping over the arguments and hashing their layouts costs more than the launch itself. So, as `dataclasses` does for
`__init__`, the comparisons for one prepared call are written out as a function. The text holds only names made here;
every value comes in through the function's globals.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

from opforge.manifest.call import Call
from opforge.runtime.arrays import READERS, library_of

Shortcut = Callable[[tuple[Any, ...], dict[str, Any], int | None], Any]
"""Takes (args, keywords, stream), whose first argument has the shape that it was made for. None means another call."""


def make_shortcut(call: Call, args: Sequence[Any], keywords: Mapping[str, Any]) -> Shortcut | None:
    scope: dict[str, Any] = {"call": call, "run": call.run, "current_stream": call.current_stream, "READERS": READERS}

    def constant(value: Any) -> str:
        scope[name := f"c{len(scope)}"] = value
        return name

    values = [*args, *keywords.values()]
    names = [f"v{index}" for index in range(len(values))]
    same, addressed = [], []
    for name, value in zip(names, values, strict=True):
        library = library_of(value)
        if library is None:
            signature = READERS[type(value)](value, [])
            equal = f"READERS[type({name})]({name}, []) == {constant(signature)}"
            # The same list may hold other axes by now.
            same.append(f"({name} is {constant(value)} or {equal})" if isinstance(value, Hashable) else equal)
        elif guard := library.guard(name, value, constant, is_first=name == "v0"):
            same.append(guard.condition)
            addressed.append(guard)
        else:
            return None
    addresses = [f"a{index}" for index in range(len(addressed))]
    placed = [f"{a} & 15 == {constant(guard.misalignment)}" for a, guard in zip(addresses, addressed, strict=True)]
    placed += [
        f"(not {constant(low)} < a{i} - a{j} < {constant(high)}{f' or a{i} == a{j}' * call.may_coincide(i, j)})"
        for i, j, low, high in call.neighbours
    ]
    absent = constant(object())
    lines = [
        "def shortcut(args, keywords, stream):",
        f"if len(args) != {len(args)} or len(keywords) != {len(keywords)}: return None",
        f"{', '.join(names[: len(args)])}, = args",
        *(
            f"{name} = keywords.get({constant(k)}, {absent})"
            for name, k in zip(names[len(args) :], keywords, strict=True)
        ),
        "try:",
        f"    if not ({' and '.join(same)}): return None",
        *(f"    {address} = {guard.address}" for address, guard in zip(addresses, addressed, strict=True)),
        "except RuntimeError: return None",  # An array with no strides or address; the full path says which.
        f"if not ({' and '.join(placed)}): return None",
    ]
    if call.missing or call.scratch or not isinstance(result := call.result(names), str):
        lines += [
            f"values, addresses = [{', '.join(names)}], [{', '.join(addresses)}]",
            "call.allocate(values, addresses, stream)",
            "return call.launch(values, addresses, stream)",
        ]
    else:
        stream = f"current_stream({constant(call.ordinal)}) if stream is None else stream"
        lines.append(f"run(({', '.join(addresses)},), {stream})")
        lines += [f"{constant(mark)}(({names[index]},))" for index, mark in call.marks]
        lines.append(f"return {result}")
    exec(_compiled("\n    ".join(lines)), scope)
    return scope["shortcut"]


@lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    return compile(text, "<opforge shortcut>", "exec")
