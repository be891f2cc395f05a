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
from opforge.generator import (
    ArgumentError,
    Definition,
    Entry,
    Family,
    Field,
    Flag,
    Launch,
    Parameters,
    Plan,
    Problem,
    Tensor,
    TVTiler,
    element_type,
    expect_tensor,
)


class Tile(NamedTuple):
    threads: int
    vector: int

    def __str__(self):
        return f"t{self.threads}_v{self.vector}"


class RowScale(Definition):
    template = Path(__file__).with_suffix(".cu.j2")
    description = "out[i, j] = x[i, j] * factors[i], multiplied in f32"
    in_place = (("x", "out"),)
    # The first that can run a problem is the default, until `opforge tune` finds a better one.
    configurations = (Tile(256, 4), Tile(64, 4), Tile(256, 1))

    def __init__(self, element):
        self.name, self.element = f"row_scale_{element}", element_type(element)
        self.elements = (self.element,)
        fields = [Field.pointer("x", element), Field.pointer("factors", "f32"), Field.value("n", "s64")]
        self.parameters = Parameters("Arguments", [*fields, Field.pointer("out", element, writable=True)])

    def entries(self, tile):
        return [Entry("kernel", "scale_row", self.parameters, tile.threads, waits=True)]

    def tilers(self, tile):
        return {"row": TVTiler(Layout((tile.threads, tile.vector), (tile.vector, 1)), tile.threads * tile.vector)}

    def problem(self, x, factors, *, out=None):
        if len(expect_tensor("x", x, self.element).shape) != 2:
            raise ArgumentError(f"x has shape {x.shape}; it must be a matrix")
        out = Tensor.dense(self.element, x.shape) if out is None else out
        tensors = {
            "x": x,
            "factors": expect_tensor("factors", factors, element_type("f32"), shape=x.shape[:1]),
            "out": expect_tensor("out", out, self.element, shape=x.shape),
        }
        for name, tensor in tensors.items():
            if tensor.size and tensor.strides != Tensor.dense(self.element, tensor.shape).strides:
                raise ArgumentError(f"{name} has strides {tensor.strides}; it must be contiguous")
        return Problem(tensors)

    def refusal(self, tile, problem):
        x, out = problem.tensors["x"], problem.tensors["out"]
        if x.shape[1] % tile.vector or min(x.alignment, out.alignment) < tile.vector * self.element.size:
            return f"its rows must be aligned to {tile.vector} elements"
        return None

    def plan(self, tile, problem, target):
        m, n = problem.tensors["x"].shape
        grid = (m, -(-n // (tile.threads * tile.vector)))
        arguments = {"x": "x", "factors": "factors", "out": "out", "n": n}
        return Plan([Launch(self.entries(tile)[0], grid, arguments)] if m * n else [])

    def reference(self, x, factors):
        return {"out": (x.astype(np.float32) * factors[:, None]).astype(x.dtype)}

    def example(self, m, n):
        return {"x": Tensor.dense(self.element, (m, n)), "factors": Tensor.dense("f32", (m,))}

    def check_calls(self):
        return [self.example(3, 1028), self.example(5, 7), self.example(0, 4)]


DEFINITIONS = [RowScale("f32"), RowScale("bf16")]
FAMILY = Family("row_scale", [Flag("m", "256", "Rows."), Flag("n", "1024", "Columns.")], lambda: DEFINITIONS)

if __name__ == "__main__":
    manifest = opforge.Manifest()
    manifest.register(FAMILY)
    print(manifest.get("row_scale_f32")(np.ones((2, 4), np.float32), np.array([2, 3], np.float32)))
