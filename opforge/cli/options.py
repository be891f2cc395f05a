"""Options that several commands share, and what they select."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from opforge.cli import notice
from opforge.cli.cutlass_flags import is_boolean, translate_flags, translate_kind, translate_patterns
from opforge.errors import ArgumentError, MissingToolError
from opforge.generator import Target
from opforge.manifest.compilers import parse_arch
from opforge.manifest.operation import Operation
from opforge.manifest.patterns import split_patterns
from opforge.manifest.plugins import load_plugins
from opforge.manifest.registry import families
from opforge.profiler.space import Case, NothingToRunError, by_kind, distinct_patterns, select_operations
from opforge.profiler.testlist import read_patterns, read_testlist
from opforge.runtime.cards import CARDS, card_for, card_named
from opforge.runtime.device import host_is_forced, open_device, why_no_gpu

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_FAMILY_PREFIX = "family_"
# A user's family may have had one of these before the commands did.
_NEWER_FLAGS = ("--report", "--floor", "--in-process", "--target")
# In `build` and `export`, these stay the command's own.
_BUILD_FLAGS = ("--arch", "--entry", "--prefix")


class Amount(click.FloatRange):
    name = "number"

    def __init__(self, most: float = 1e9) -> None:
        super().__init__(0, most)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail("nan is not a number.", param, ctx)
        return number


class Command(click.Command):
    """Takes --plugin, and booleans as cutlass_profiler writes them."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        help_text = "A Python file that registers activations or families; may be repeated."
        self.params.append(
            click.Option(["--plugin", "plugins"], type=Path, multiple=True, metavar="FILE", help=help_text)
        )

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Plugins come first, since a family brings flags of its own.
        following = [*args[1:], ""]
        load_plugins(
            Path(after if arg == "--plugin" else arg.removeprefix("--plugin="))
            for arg, after in zip(args, following, strict=False)
            if arg.startswith("--plugin=") or (arg == "--plugin" and after)
        )
        args = self.prepare(args)
        booleans = {
            name for p in self.params if p.type is click.BOOL and not getattr(p, "is_flag", 0) for name in p.opts
        }
        args = [
            f"{arg}=true" if arg in booleans and not is_boolean(after) else arg
            for arg, after in zip(args, following, strict=False)
        ]
        return super().parse_args(ctx, args)

    def prepare(self, args: list[str]) -> list[str]:
        """A subclass's chance to add options and to rewrite arguments, once the plugins are loaded."""
        return args


class ProblemCommand(Command):
    """Also takes the problem flags of every family, with hyphens or underscores."""

    def prepare(self, args: list[str]) -> list[str]:
        self._add_problem_flags()
        return translate_flags(args, {name for parameter in self.params for name in parameter.opts})

    def _add_problem_flags(self) -> None:
        taken = {name: parameter.name or "" for parameter in self.params for name in parameter.opts}
        for family in families().values():
            for flag in family.flags:
                names = [f"--{name}" for name in (flag.name, *flag.aliases)]
                if names[0] in _NEWER_FLAGS and not taken.get(names[0], _FAMILY_PREFIX).startswith(_FAMILY_PREFIX):
                    self._give_up(taken.pop(names[0]))
                if names[0] not in taken:
                    taken[names[0]] = _FAMILY_PREFIX + flag.name
                    help_text = f"{flag.help}  [{family.kind} default: {flag.default}]"
                    self.params.append(click.Option([*names, taken[names[0]]], metavar="LIST", help=help_text))
                elif not taken[names[0]].startswith(_FAMILY_PREFIX) and names[0] not in _BUILD_FLAGS:
                    raise ArgumentError(
                        f"the family {family.kind} has a flag {names[0]}, which this command already takes"
                    )

    def _give_up(self, name: str) -> None:
        """The option keeps its default, and can still be set as --opforge-NAME."""
        for parameter in self.params:
            if parameter.name == name:
                parameter.opts = [f"--opforge-{parameter.opts[0].removeprefix('--')}"]


def problem_flags(options: dict[str, Any]) -> dict[str, str]:
    return {
        name.removeprefix(_FAMILY_PREFIX): value
        for name, value in options.items()
        if name.startswith(_FAMILY_PREFIX) and value is not None
    }


def stack(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def boolean(name: str, default: bool | None, help_text: str) -> Callable[[Any], Any]:
    return click.option(name, type=click.BOOL, default=default, metavar="[BOOL]", show_default=True, help=help_text)


def patterns(name: str, help_text: str) -> Callable[[Any], Any]:
    def split(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> list[str]:
        if any(not split_patterns(text) for text in texts) and name != "--ignore-kernels":
            raise click.BadParameter("it holds no pattern.")
        return distinct_patterns(split_patterns(",".join(texts)))

    return click.option(name, multiple=True, callback=split, metavar="PATTERNS", help=help_text)


selection_options = stack(
    patterns("--kernels", "Operations to take: each pattern's pieces, split at *, occur in order in the name."),
    patterns("--ignore-kernels", "Operations to leave out, even if --kernels takes them."),
    click.option("--kernels-file", type=EXISTING_FILE, help="More patterns for --kernels, one a line."),
    click.option("--operation", metavar="KIND", help="Take one family only, such as split_k."),
)


testlist_option = click.option(
    "--testlist-file", type=EXISTING_FILE, help="CSV: an operation's name, then its arguments."
)
arch_option = click.option(
    "--arch", "archs", multiple=True, metavar="LIST", help="Such as sm_80,sm_90. Else this machine's GPU's, or sm_90."
)
target_option = click.option("--target", metavar="CARD", help=f"The card to choose for: {', '.join(CARDS)}.")


def kernel_patterns(options: dict[str, Any]) -> list[str]:
    from_file = read_patterns(options["kernels_file"]) if options["kernels_file"] else []
    return distinct_patterns(options["kernels"] + from_file)


def selected_operations(
    options: dict[str, Any], *, core_only: bool, among: Sequence[Operation] = ()
) -> list[Operation]:
    patterns = translate_patterns(kernel_patterns(options))
    kind = translate_kind(options["operation"])
    return select_operations(patterns, options["ignore_kernels"], kind, core_only=core_only, among=among)


def selected_cases(
    options: dict[str, Any], narrowed: Callable[[list[Operation]], list[Operation]] = lambda operations: operations
) -> list[Case]:
    """The selected operations, each with a row's arguments if there is a test list."""
    path = options["testlist_file"]
    if not path:
        return list(by_kind(narrowed(selected_operations(options, core_only=True))))
    rows = read_testlist(path, notice)
    in_list = [operation for row in rows for operation in row.operations]
    wanted = set(narrowed(selected_operations(options, core_only=False, among=in_list)))
    cases = [row._replace(operations=kept) for row in rows if (kept := [o for o in row.operations if o in wanted])]
    if not cases:
        raise NothingToRunError(f"the kernel filters leave no row of {path}")
    if len(cases) < len(rows):
        notice(f"{path}: the kernel filters leave out {len(rows) - len(cases)} of {len(rows)} rows")
    if repeats := len(cases) - len({case.key for case in cases}):
        notice(f"{path}: rows that give the same problem run once, which saves {repeats} of {len(rows)}")
    return cases


def targets(options: dict[str, Any]) -> list[Target]:
    """The cards that --target names, and one for each other --arch: this machine's GPU, or else the table's."""
    named = [card_named(name) for name in split_patterns(options["target"] or "")]
    words = split_patterns(",".join(options.get("archs", ())).lower())
    own = None if host_is_forced() or why_no_gpu() else open_device(0).target
    for word in words or ([] if named else [str(own.arch if own else 90)]):
        if word == "host":
            named.append(open_device(None).target)
        elif (arch := parse_arch(word)) not in [card.arch for card in named if card.name != "host"]:
            named.append(own if own and own.arch == arch else card_for(arch))
    return list(dict.fromkeys(named))


def device_ordinals(text: str | None, local_rank: int | None = None) -> list[int | None]:
    """None stands for the emulator."""
    if text is None and (host_is_forced() or why_no_gpu()):
        return [None]
    names = split_patterns((text or "").lower())
    if names and set(names) == {"host"}:
        return [None] * len(names)
    if text is not None and names != ["all"] and not (names and all(n.isdecimal() and len(n) < 6 for n in names)):
        raise ArgumentError(f"the device is {text!r}; pass GPU numbers, all, or host")
    if reason := why_no_gpu():
        raise MissingToolError(f"{reason}; --device=host runs on the emulator")
    from opforge.runtime.gpu import device_count

    if text is None:
        return [(local_rank or 0) % device_count()]
    return list(range(device_count())) if names == ["all"] else list(dict.fromkeys(map(int, names)))
