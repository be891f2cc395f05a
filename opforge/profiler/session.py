"""One sweep from its request to its files. `opforge profile`, `opforge tune` and `opforge.profile` all run this."""

from collections.abc import Sequence
from contextlib import ExitStack

from opforge.manifest.plugins import names_outside_plugins
from opforge.profiler.request import Request
from opforge.profiler.results import Row
from opforge.profiler.sweep import Sweep
from opforge.profiler.sweep_files import SweepFiles


class Watcher:
    """Hears how a sweep goes."""

    def begin(self, total: int, resumed: Sequence[Row]) -> None:
        """Every check has passed. The total includes the rows that an earlier run left."""

    def announce(self, row: Row) -> None:
        """It is about to run."""

    def add(self, row: Row, ends_job: bool) -> None:
        """It is measured, and in the files."""


def run(request: Request, ordinals: Sequence[int | None], watcher: Watcher) -> list[Row]:
    in_process = request.in_process or _needs_this_process(request)
    with ExitStack() as stack:
        files = SweepFiles(request, stack)
        sweep = stack.enter_context(Sweep(request, ordinals, in_process))
        sweep.require_same_conditions(files.resumed, request.outputs.json)
        stack.callback(files.finish)
        for row in files.resumed:
            files.add(row, resumed=True)
        watcher.begin(sweep.row_count(), files.resumed)
        for row, ends_job in sweep.run({row.key for row in files.resumed}, watcher.announce):
            files.add(row, resumed=False)
            watcher.add(row, ends_job)
    return files.rows


def _needs_this_process(request: Request) -> bool:
    """A worker loads the plugins again, but cannot know what the program itself has registered."""
    operations = {job.operation.name for job in request.jobs}
    return any(
        name in request.candidates.providers or any(f"{name}_" in operation for operation in operations)
        for name in names_outside_plugins()
    )
