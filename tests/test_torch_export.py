import pytest
from helpers import exhaustive

import opforge

torch = pytest.importorskip("torch")

LOAD = """
import sys, torch, opforge.torch
program, (inputs, expected) = torch.export.load("layer.pt2").module(), torch.load("case.pt")
assert all(torch.equal(a.float(), b.float()) for a, b in zip(program(*inputs), expected, strict=True))
"""


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("bias", torch.arange(16.0))

    def forward(self, w):
        out = opforge.split_k_reduce(w, bias=self.bias, alpha=0.5, activation="clamp", lower_bound=-float("inf"))
        total = torch.empty_like(out[:, 0])
        opforge.get("axis_reduce_sum_f32_f32_f32")(out, (1,), out=total)
        return total, opforge.cast_transpose(out, scale=2).out_t


@pytest.mark.parametrize("strict", [exhaustive(False), True])
def test_a_saved_program_runs_another_size_in_a_new_process(device, python, tmp_path, strict):
    place = "cpu" if device.is_host else "cuda"
    layer, sizes = Layer().to(place), ({1: torch.export.Dim("tokens", min=2, max=4096)},)
    program = torch.export.export(layer, (torch.randn(3, 5, 16, device=place),), dynamic_shapes=sizes, strict=strict)
    inputs = (torch.randn(3, 37, 16, device=place),)
    assert torch.equal(program.module()(*inputs)[0], layer(*inputs)[0])
    if not strict:
        torch.export.save(program, tmp_path / "layer.pt2")
        torch.save((inputs, layer(*inputs)), tmp_path / "case.pt")
        python("-c", LOAD)


def test_a_call_that_a_program_stored_with_version_1_runs():

    spec = (
        "(1, 'reduce_add_linear_combination_f32_f32_f32', (), ('workspace',), ('alpha',), ('axis',), (('pdl', False),))"
    )
    assert (torch.ops.opforge.call(spec, [torch.ones(2, 8)], [3.0], [0])[0] == 6).all()
    with pytest.raises(ValueError, match="version 2"):
        torch.ops.opforge.call(spec.replace("1", "2"), [torch.ones(2, 8)], [3.0], [0])


def test_what_cannot_be_exported_is_named():
    class OnAStream(torch.nn.Module):
        def forward(self, w):
            return opforge.split_k_reduce(w, stream=0)

    with pytest.raises(ValueError, match="stream= cannot be exported"):
        torch.export.export(OnAStream(), (torch.ones(2, 8),))
