"""Pictures of thread-value layouts."""

import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from opforge.errors import ArgumentError
from opforge.generator import TVTiler
from opforge.manifest.files import replace_file

_MOST_ACROSS, _MOST_DOWN = 32, 16


def draw_layouts(tilers: Mapping[str, TVTiler], title: str, path: Path) -> None:
    """Each tile's corner, a cell per element, labelled with its thread. A whole tile would be too fine to read."""
    if path.suffix.lower() != ".svg":
        raise ArgumentError(f"--layout is {path}; name an .svg file")
    corners = {
        name: tiler.owners().reshape(tiler.shape[0], -1, order="F").T[:_MOST_DOWN, :_MOST_ACROSS]
        for name, tiler in tilers.items()
    }
    heights = [0.3 * len(corner) + 1 for corner in corners.values()]
    figure = Figure((12, sum(heights) + 0.5), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(len(corners), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (name, corner) in zip(panels, corners.items(), strict=True):
        axes.pcolormesh(np.ma.masked_less(corner, 0) % 8, cmap="Pastel2", vmin=-0.5, vmax=7.5, edgecolors="white")
        for (down, across), thread in np.ndenumerate(corner):
            axes.text(across + 0.5, down + 0.5, f"T{thread}" if thread >= 0 else "", ha="center", va="center", size=7)
        axes.invert_yaxis()
        axes.locator_params(integer=True)
        axes.set_title(f"{name}: {tilers[name].layout_tv} over {tilers[name].shape}, first mode across", size=9)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    replace_file(path, svg.getvalue())
