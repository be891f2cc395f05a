"""One HTML page that needs no network."""

import io
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from matplotlib import rc_context
from matplotlib.figure import Figure

from opforge.profiler import plots
from opforge.profiler.repeats import conditions, on_last_source, pool_all
from opforge.profiler.results import Row


def render_report(rows: Sequence[Row]) -> str:
    groups: dict[tuple[str, str, str, str], list[Row]] = defaultdict(list)
    for row in pool_all(on_last_source(rows)):
        if row.bytes:
            groups[row.operation, row.device, row.cache, conditions(row)].append(row)
    sections = []
    for heading, members in groups.items():
        providers = {row.provider for row in members}
        figures = [_svg(plots.bandwidth, members, 6)]
        if "opforge" in providers:
            figures += [_svg(plots.speedup, members, 6)] if len(providers) > 1 else []
            figures += [_svg(plots.winners, members, 8)]
        sections.append((heading, figures))
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined
    )
    return environment.get_template("report.html.j2").render(
        sections=sections,
        rows=rows,
        conditions=conditions,
        has_conditions=any(map(conditions, rows)),
        devices={row.device: row.environment for row in rows if row.environment},
        counts=Counter(row.disposition for row in rows),
        tags=list(dict.fromkeys(tag for row in rows for tag in row.tags)),
    )


def _svg(draw: Callable[[Any, Sequence[Row]], None], rows: Sequence[Row], width: float) -> str:
    with rc_context({"svg.fonttype": "none", "text.parse_math": False, "axes.formatter.use_mathtext": False}):
        figure = Figure((width, 3.8), layout="constrained")
        draw(figure.subplots(), rows)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
