"""The files that one sweep writes, and the rows that it takes over from an earlier one."""

from collections import defaultdict
from collections.abc import Hashable
from contextlib import ExitStack
from pathlib import Path

from opforge.errors import ArgumentError
from opforge.profiler.files import claim, require_writable
from opforge.profiler.report import write_report
from opforge.profiler.request import Request, blank_row
from opforge.profiler.results import Row
from opforge.profiler.sinks import CsvFile, JsonFile, JunitFile, junit_path
from opforge.profiler.worker import was_killed


class SweepFiles:
    """Every check on them is made here, before any is touched. They are this sweep's until `claims` is closed."""

    def __init__(self, request: Request, claims: ExitStack) -> None:
        outputs = request.outputs
        self._request = request
        self._claims = claims
        self._appends = outputs.appends
        self._json: JsonFile | None = None
        self._csv: dict[str, CsvFile] = {}
        self._junit: dict[str, JunitFile] = {}
        self._report = outputs.report and self._of_shard(outputs.report)
        self.rows: list[Row] = []
        self.resumed: list[Row] = []
        """The earlier rows that need not run again."""
        self._killed: dict[Hashable, list[Row]] = defaultdict(list)
        """The earlier rows that run again, since their worker was killed. Each gives way to its new row."""
        if outputs.report and outputs.json and outputs.report.resolve() == outputs.json.resolve():
            raise ArgumentError(f"--report and --json both name {outputs.json}")
        if self._report:
            require_writable(self._report)
        if outputs.json:
            self._open_json(outputs.json, outputs.resumes)
        for kind in request.kinds:
            if outputs.csv:
                self._open_csv(outputs.csv, kind)
            if outputs.junit:
                self._open_junit(outputs.junit, kind)

    def add(self, row: Row, *, resumed: bool) -> None:
        if self._request.reports:
            self._write(row, resumed)
        self.rows.append(row)

    def finish(self) -> None:
        for file in self._junit.values():
            file.finish()
        if self._report and self.rows and self._request.reports:
            write_report(self._report, self.rows)

    def _write(self, row: Row, resumed: bool) -> None:
        if self._json and not resumed:
            self._json.add(row.line())
            if killed := self._killed.pop(row.key, None):
                self._json.remove(killed)
        if self._csv and not (resumed and self._appends):
            self._csv[row.kind].add(row)
        if self._junit:
            self._junit[row.kind].add(row)

    def _of_shard(self, named: Path) -> Path:
        return named.parent / f"{named.stem}{self._request.shard.suffix}{named.suffix}"

    def _open_json(self, named: Path, resumes: bool) -> None:
        path = self._of_shard(named)
        keeps_rows = resumes or self._appends
        self._claim(path, shared=keeps_rows)
        self._json = JsonFile(path, keeps_rows)
        if resumes:
            self._take_over(self._json.earlier)

    def _take_over(self, earlier: list[Row]) -> None:
        problems = {blank_row(job).problem_key for job in self._request.jobs}
        for row in earlier:
            if was_killed(row):
                self._killed[row.key].append(row)
            elif row.problem_key in problems:
                self.resumed.append(row)

    def _open_csv(self, base: str, kind: str) -> None:
        base = (base + self._request.shard.suffix).removesuffix(".csv")
        path = Path(f"{base}.{kind}.csv")
        self._claim(path, shared=self._appends)
        jobs = [job for job in self._request.jobs if job.operation.kind == kind]
        self._csv[kind] = CsvFile(path, jobs, list(self._request.candidates.tags), self._appends)

    def _open_junit(self, base: str, kind: str) -> None:
        path = junit_path(base + self._request.shard.suffix, kind)
        self._claim(path, shared=self._appends)
        self._junit[kind] = JunitFile(path, kind, self._request.candidates.tags)

    def _claim(self, path: Path, *, shared: bool) -> None:
        require_writable(path)
        if self._request.reports:
            self._claims.enter_context(claim(path, shared=shared))
