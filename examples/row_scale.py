"""A family of your own, in this file and row_scale.cu.j2: out[i, j] = x[i, j] * factors[i].

python examples/row_scale.py
opforge check   --plugin=examples/row_scale.py --operation=row_scale
opforge profile --plugin=examples/row_scale.py --operation=row_scale --m=4096 --n=1024:4096:1024
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from tensor_layouts import Layout

import opforge
from opforge import generator as g


class Tile(NamedTuple):
    threads: int
    vector: int

    def __str__(self):
        return f"t{self.threads}_v{self.vector}"


class RowScale(g.Definition):
    template = Path(__file__).with_suffix(".cu.j2")
    description = "out[i, j] = x[i, j] * factors[i], multiplied in f32"
    # The first that can run a problem is the default, until `opforge tune` finds a better one.
    configurations = (Tile(256, 4), Tile(64, 4), Tile(256, 1))

    def __init__(self, element):
        self.name = f"row_scale_{element}"
        self.element = g.element_type(element)
        self.elements = (self.element,)
        self.operands = g.Operands(
            g.Input("x", element, ("m", "n"), contiguous=True),
            g.Input("factors", "f32", ("m",), contiguous=True),
            g.Output("out", element, ("m", "n"), contiguous=True, may_be="x"),
        )
        fields = [g.Field.pointer("x", element), g.Field.pointer("factors", "f32"), g.Field.value("n", "s64")]
        self.parameters = g.Parameters("Arguments", [*fields, g.Field.pointer("out", element, writable=True)])

    def entries(self, tile):
        return [g.Entry("kernel", "scale_row", self.parameters, tile.threads, waits=True)]

    def tilers(self, tile):
        return {"row": g.TVTiler(Layout((tile.threads, tile.vector), (tile.vector, 1)), tile.threads * tile.vector)}

    def refusal(self, tile, problem):
        x, out = problem.tensors["x"], problem.tensors["out"]
        if not (x.aligns(tile.vector, x.shape[1]) and out.aligns(tile.vector)):
            return f"its rows must be aligned to {tile.vector} elements"
        return None

    def plan(self, tile, problem, target):
        m, n = problem.tensors["x"].shape
        grid = (m, -(-n // (tile.threads * tile.vector)))
        arguments = {"x": "x", "factors": "factors", "out": "out", "n": n}
        return g.Plan([g.Launch(self.entries(tile)[0], grid, arguments)] if m * n else [])

    def reference(self, x, factors):
        return {"out": (x.astype(np.float32) * factors[:, None]).astype(x.dtype)}

    def example(self, m, n):
        return {"x": g.Tensor.dense(self.element, (m, n)), "factors": g.Tensor.dense("f32", (m,))}

    def check_calls(self):
        return [self.example(3, 1028), self.example(5, 7), self.example(0, 4)]


DEFINITIONS = [RowScale("f32"), RowScale("bf16")]
FAMILY = g.Family("row_scale", [g.Flag("m", "256", "Rows."), g.Flag("n", "1024", "Columns.")], lambda: DEFINITIONS)

if __name__ == "__main__":
    manifest = opforge.Manifest()
    manifest.register(FAMILY)
    print(manifest.get("row_scale_f32")(np.ones((2, 4), np.float32), np.array([2, 3], np.float32)))
