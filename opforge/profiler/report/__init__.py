"""One HTML page that needs no network, and the part of it that a notebook shows."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from opforge.manifest.files import replace_file
from opforge.profiler import summary, text
from opforge.profiler.repeats import conditions
from opforge.profiler.report import charts
from opforge.profiler.results import Row


def write_report(path: Path, rows: Sequence[Row]) -> None:
    tags = list(dict.fromkeys(tag for row in rows for tag in row.tags))
    page = _render("page.html.j2", rows, tags=tags, has_conditions=any(map(conditions, rows)))
    replace_file(path, page.encode(errors="xmlcharrefreplace"))


def fragment(rows: Sequence[Row]) -> str:
    return _render("fragment.html.j2", rows)


def _render(template: str, rows: Sequence[Row], **more: object) -> str:
    return _environment().get_template(template).render(rows=rows, tables=summary.tables(rows), **more)


@cache
def _environment() -> Environment:
    loader = FileSystemLoader(Path(__file__).parent)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.globals |= {"summary": summary, "text": text, "charts": charts, "conditions": conditions}
    return environment
