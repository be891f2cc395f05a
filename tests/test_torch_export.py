import pytest
from helpers import exhaustive
from quantising import same_tensors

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


class Recipes(torch.nn.Module):
    def forward(self, x, offsets):
        current = opforge.cast_transpose(x, scale="current", offsets=offsets)
        rows = opforge.quantize_blockwise(x, block="row")
        mxfp8 = opforge.quantize_blockwise(x, block=(1, 32), scale_layout="torch")
        # torch cannot save a program that has its packed type.
        nvfp4 = opforge.epilogue(x, block=(1, 16), scale=300.0, out=torch.empty_like(x[:, :32], dtype=torch.uint8))
        return current.out_t, current.scale_inv, *rows, *mxfp8, nvfp4.out, nvfp4.scale_inv


@pytest.mark.parametrize("strict", [False, exhaustive(True)])
def test_the_training_recipes_are_saved_with_a_dynamic_number_of_tokens(device, tmp_path, strict):
    def inputs(tokens):
        place = "cpu" if device.is_host else "cuda"
        return torch.randn(tokens, 64, device=place).bfloat16(), torch.tensor([3, tokens], device=place).int()

    sizes = {0: torch.export.Dim("tokens", min=2, max=4096)}, None
    torch.export.save(
        torch.export.export(Recipes(), inputs(10), dynamic_shapes=sizes, strict=strict), tmp_path / "p.pt2"
    )
    other = inputs(200)
    assert same_tensors(torch.export.load(tmp_path / "p.pt2").module()(*other), Recipes()(*other))
