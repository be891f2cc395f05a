"""Measures on a GPU, checks the targets, and writes the tables and the plot of docs/performance.md.

With no flags it runs the short form, which ends within 8 minutes. It exits with 1 if a result is wrong, a part does
not finish, or a target is missed that benchmarks/known_misses.py does not list.
"""

import argparse
import math
import os
import signal
import sys
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from benchmarks import ROOT, parts
from benchmarks.command import markdown, page, results, runner
from benchmarks.command.results import Results, Table
from benchmarks.command.score import score
from benchmarks.known_misses import KNOWN_MISSES
from benchmarks.parts import Form, Part
from opforge.manifest.call import device_for_host_arrays
from opforge.profiler.environment import describe_device
from opforge.profiler.results import HEADER
from opforge.runtime.device import host_is_forced, why_no_gpu

PAGE, PLOT = ROOT / "docs" / "performance.md", ROOT / "docs" / "split-k.png"
PLOTTED_PART = "split_k.suite"
EMULATOR = "host"
# For starting, and for writing the page: the parts must end this long before the short form does.
SPARE_SECONDS = 15


def main(module: str | None = None) -> None:
    """A module's own command runs its parts alone, and leaves the page as it is."""
    parser = _parser(module)
    options = parser.parse_args()
    try:
        if options.list:
            print(_listing(parts.select([module]) if module else parts.PARTS))
            return
        saved = results.read(options.write) if options.write else _measure(options, module)
        if options.json:
            rows = [row for outcome in saved.outcomes.values() for row in outcome.rows]
            options.json.write_text(HEADER + "".join(row.line() for row in rows))
        if not module:
            _write_page(saved)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    total = score(saved, KNOWN_MISSES)
    print(f"\n{total}")
    sys.exit(1 if total.failures else 0)


def _parser(module: str | None) -> argparse.ArgumentParser:
    prog = f"python -m benchmarks.{module}" if module else "python -m benchmarks"
    parser = argparse.ArgumentParser(prog, description=sys.modules["__main__"].__doc__ if module else __doc__)
    parser.add_argument("--only", metavar="NAMES", help="the parts or modules to run, with commas between them")
    parser.add_argument("--long", action="store_true", help="run the slow parts too, and verify problems of any size")
    parser.add_argument("--list", action="store_true", help="list the parts, and run nothing")
    parser.add_argument("--deadline", type=float, metavar="SECONDS", help="stop measuring after this long")
    parser.add_argument("--seed", type=int, default=1, help="for random shapes")
    parser.add_argument("--results", type=Path, metavar="FILE", help="a new file to save in; else in build/benchmarks/")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the profiler's rows, for `opforge report`")
    parser.set_defaults(write=None)
    if not module:
        parser.add_argument("--write", type=Path, metavar="FILE", help="score these results and write the page; no GPU")
    return parser


def _chosen_parts(options: argparse.Namespace, module: str | None) -> list[Part]:
    if options.only:
        return parts.select([f"{module}.{name}" if module else name for name in options.only.split(",")])
    if module:
        return parts.select([module])
    forms = (Form.SHORT, Form.LONG) if options.long else (Form.SHORT,)
    return [part for part in parts.PARTS if part.form in forms]


def _measure(options: argparse.Namespace, module: str | None) -> Results:
    start = time.monotonic()
    chosen = _chosen_parts(options, module)
    if not host_is_forced() and (reason := why_no_gpu()):
        raise ValueError(f"measuring needs a GPU: {reason}")
    is_short_form = not (module or options.only or options.long)
    deadline = options.deadline
    if deadline is None:
        deadline = parts.SHORT_FORM_SECONDS - SPARE_SECONDS if is_short_form else math.inf
    path = (options.results or ROOT / "build" / "benchmarks" / time.strftime("%Y%m%d-%H%M%S.jsonl")).resolve()
    results.create(path, *_card_and_versions(), [part.name for part in chosen], options.seed)

    # The parts are in process groups of their own, so they would outlive a signal that did not unwind this process.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    compiling_seconds = runner.measure(runner.Run(chosen, path, options.seed, options.long, deadline))
    seconds = time.monotonic() - start
    if is_short_form:
        results.append(path, "short_form", None, seconds=seconds)

    saved = results.read(path)
    lines = [[part.name, round(saved.outcomes[part.name].seconds), part.seconds] for part in chosen]
    lines = [["compiling ahead", round(compiling_seconds), None], *lines, ["in all", round(seconds), None]]
    print(f"\n{markdown.table(Table(['part', 'seconds', 'estimate'], lines))}")
    print(f"\nOn {saved.setup}. The results are in {os.path.relpath(path)}.")
    return saved


def _card_and_versions() -> tuple[str, dict[str, str]]:
    """Versions are cut to what the page quotes."""
    device = device_for_host_arrays()
    facts = describe_device(device)
    versions = {}
    if "driver" in facts:
        versions["driver"] = facts["driver"].split(".")[0]
    if "nvrtc" in facts:
        versions["NVRTC"] = facts["nvrtc"]
    for name, package in (("torch", "torch"), ("CUTLASS", "nvidia-cutlass")):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = ".".join(metadata.version(package).split(".")[:2])
    return device.target.name, versions


def _write_page(saved: Results) -> None:
    if saved.card == EMULATOR:
        print("The emulator's times mean nothing, so the page stays as it is.")
        return
    PAGE.write_text(page.updated(PAGE.read_text(), saved, KNOWN_MISSES))
    print(f"Wrote {os.path.relpath(PAGE)}.")
    plotted = saved.outcomes.get(PLOTTED_PART)
    if plotted and not plotted.faults:
        from benchmarks.command import plot  # Every part imports this module, and matplotlib is slow to import.

        plot.draw(plotted.rows, PLOT)
        print(f"Wrote {os.path.relpath(PLOT)}.")


def _listing(listed: list[Part]) -> str:
    lines = [[part.name, part.form.value, part.seconds, "yes" if part.is_on_page else "no"] for part in listed]
    return markdown.table(Table(["part", "form", "estimated seconds", "on the page"], lines))
