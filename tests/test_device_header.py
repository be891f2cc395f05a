"""The reduce header's functions, in a kernel that includes nothing else of opforge."""

from math import prod
from pathlib import Path

import numpy as np
import pytest
from helpers import dtype, exhaustive

import opforge
from opforge.generator import Definition, Entry, Family, Field, Launch, Parameters, Plan, Problem, Tensor, element_type

TYPES = ("f16", "bf16", "f32", "f64", "s32", "s64", "bool")
BLOCKS = [(1,), (31,), (33,), (100,), (1024,), (11, 3), (5, 4, 5), (16, 8, 8)]


class EveryForm(Definition):
    template, configurations, description = Path(__file__).parent / "plugins" / "header.cu.j2", ("only",), ""

    def __init__(self, name):
        self.name, self.elements, self.header = f"header_{name}", [element_type(name)], opforge.device_header("reduce")
        numbers = ["Sum", "Prod", "Max", "Min", "AbsMax", "ArgMax", "ArgMin"]
        self.operators = ["All", "Any"] if name == "bool" else numbers + ["Mean"] * ("f" in name)
        fields = [Field.pointer("x", name), Field.pointer("out", "f64", writable=True)]
        self.entry = Entry("kernel", "every_operator", Parameters("Arguments", fields), 1024)

    def entries(self, configuration):
        return [self.entry]

    def tilers(self, configuration):
        return {}

    def check_calls(self):
        return []

    def problem(self, x, block):
        problem = Problem({"x": x, "out": Tensor.dense("f64", (len(self.operators), 6, prod(block)))})
        self.block = block
        return problem

    def plan(self, configuration, problem, target):
        return Plan([Launch(self.entry, (1,), {"x": "x", "out": "out"}, block=self.block)])


DEFINITIONS = {name: EveryForm(name) for name in TYPES}
MANIFEST = opforge.Manifest()
MANIFEST.register(Family("header", [], DEFINITIONS.values))


def absmax(values, axis=None):
    return abs(values).max(axis)


@pytest.mark.parametrize("name", [name if name in ("f32", "bool") else exhaustive(name) for name in TYPES])
def test_every_operator_form_and_block_shape(device, name):
    # Sums and products of these are exact in any order.
    rng = np.random.default_rng(3)
    values = rng.choice([1, -1], 1600) * np.where(rng.random(1600) < 0.01, 2, 1)
    x = (np.arange(1600) % 97 < 60 if name == "bool" else values).astype(dtype(name))
    wide = x.astype(np.float64)
    for block in BLOCKS:
        threads = prod(block)
        results = MANIFEST.get(f"header_{name}")(x, block)
        for operator, got in zip(DEFINITIONS[name].operators, results, strict=True):
            function = absmax if operator == "AbsMax" else getattr(np, operator.lower())
            per_warp = [function(wide[t // 32 * 32 : min(t // 32 * 32 + 32, threads)]) for t in range(threads)]
            folded = np.pad(function(wide[:210].reshape(30, 7), axis=0), (0, threads))[:threads]
            whole = [function(part) for part in (wide[3:73], wide[:threads], wide[1 : threads + 1], wide[5:1505])]
            expected = np.stack(np.broadcast_arrays(per_warp, *whole, folded)).astype(np.float64)
            np.testing.assert_allclose(got, expected, rtol=1e-7 * (operator == "Mean"), err_msg=f"{operator} {block}")


def test_any_byte_but_zero_in_a_buffer_is_true(device):
    x = np.resize(np.array([2, 4, 128], np.uint8), 1600).view(bool)
    forms_that_read_a_buffer = [1, 4, 5]
    assert (MANIFEST.get("header_bool")(x, (7,))[:, forms_that_read_a_buffer] == 1).all()


def test_an_unknown_header_is_named():
    with pytest.raises(ValueError, match="nearest: reduce"):
        opforge.device_header("reduction")
