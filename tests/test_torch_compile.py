import numpy as np
import pytest
from helpers import PLAIN

import opforge

torch = pytest.importorskip("torch")


@pytest.fixture
def rand(device):
    torch.compiler.reset()
    return lambda *shape: torch.randn(shape, device="cpu" if device.is_host else "cuda")


@pytest.fixture
def compiled(device):
    """Inductor's own C++ build would take longer on a CPU than all the other tests together."""
    backend = "aot_eager" if device.is_host else "inductor"
    return lambda function, **options: torch.compile(function, fullgraph=True, **{"backend": backend} | options)


def test_the_plain_function_with_changing_shapes_and_scalars(rand, compiled):
    def layer(w, bias, alpha):
        return opforge.split_k_reduce(w * 2, bias=bias, alpha=alpha, activation="swiglu", out_dtype=torch.float16) + 1

    fused = compiled(layer)
    for m, alpha in ((4, 0.5), (6, 0.25), (9, 2.0), (11, 2.0)):
        w, bias = rand(3, m, 16), rand(16)
        assert torch.equal(fused(w, bias, alpha), layer(w, bias, alpha))


def test_dynamic_shapes_compile_once(rand, compiled):
    op = opforge.Manifest().get(PLAIN + "f32_f32_f32")
    fused = compiled(lambda w, weights: op(w, axis=1, weights=weights, pdl=False), dynamic=True)
    fused(rand(5, 3, 8), rand(5, 3))
    with torch.compiler.set_stance("fail_on_recompile"):
        w, weights = rand(7, 4, 24), rand(7, 4)
        assert torch.equal(fused(w, weights), op(w, axis=1, weights=weights))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: opforge.reduce(x, "sum", 0),
        lambda x: opforge.cast_transpose(x, activation="relu", act_input=x, dbias=True).out_t.float(),
        lambda x: opforge.quantize_blockwise(x).scale_inv,
    ],
)
def test_the_other_families_take_dynamic_shapes(rand, compiled, call):
    fused = compiled(call, dynamic=True)
    fused(rand(130, 3, 200))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(fused(x := rand(150, 5, 264)), call(x))


def test_a_call_that_cannot_be_compiled_breaks_the_graph_and_runs(rand):
    w = rand(2, 8)
    broken = torch.compile(
        lambda w: opforge.split_k_reduce(w * 2, alpha=np.float32(2), stream=0) + 1, backend="aot_eager"
    )
    assert torch.equal(broken(w), 4 * w.sum(0) + 1)
    bounded = torch.compile(
        lambda w: opforge.split_k_reduce(w * 2, activation="clamp", lower_bound=np.float32(99)), backend="eager"
    )
    assert (bounded(w) == 99).all()


def test_outputs_that_are_passed_in_are_written(rand, compiled):
    def update(w, c):
        op = opforge.get(PLAIN + "f32_f32_f32")
        return op(w, source=c, beta=1, out=c, config=op.configurations[0]) * 2

    w, c = rand(3, 4, 8), rand(4, 8)
    expected = opforge.split_k_reduce(w, source=c, beta=1)
    assert torch.equal(compiled(update)(w, c), 2 * expected) and torch.equal(c, expected)


def test_amax_is_updated_while_the_output_is_allocated(rand, compiled):
    w, amax = rand(1, 4, 8), rand(1).zero_()
    out = compiled(lambda w, amax: opforge.split_k_reduce(w, out_dtype="e4m3", amax=amax))(w, amax)
    assert amax == w.abs().max() and torch.equal(out.float(), w[0].to(torch.float8_e4m3fn).float())


def test_a_gradient_is_refused_and_a_wrong_call_is_named(rand, compiled):
    fused = compiled(lambda w, bias: opforge.split_k_reduce(w, bias=bias))
    with pytest.raises(Exception, match="bias requires a gradient"):
        fused(rand(2, 8), rand(8).requires_grad_())
    with pytest.raises(Exception, match="bias has shape"):
        fused(rand(2, 8), rand(7))
    with torch.no_grad():
        assert not fused(rand(2, 8), rand(8).requires_grad_()).requires_grad


@pytest.mark.gpu
def test_compiled_graphs_replay():
    fused = torch.compile(
        lambda w: opforge.split_k_reduce(w + 1, activation="relu"), fullgraph=True, mode="reduce-overhead"
    )
    for value in range(4):
        assert (fused(torch.full((3, 64), float(value), device="cuda")) == 3 * (value + 1)).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda x, value: opforge.split_k_reduce(x, alpha=value, source=x[0], beta=value / 2),
        lambda x, value: opforge.split_k_reduce(x, activation="clamp", lower_bound=value, out=torch.empty_like(x[0])),
        lambda x, value: opforge.cast_transpose(x, scale=value).out.float(),
    ],
)
def test_a_changing_float_does_not_recompile(rand, compiled, call):
    fused, x = compiled(call), rand(3, 4, 8)
    for value in (0.5, 0.25):  # As with a size, torch takes the first value for a constant.
        fused(x, value)
    with torch.compiler.set_stance("fail_on_recompile"):
        for value in (0.3, -1.7, 0.0):
            assert torch.equal(fused(x, value), call(x, value))


@pytest.mark.gpu
def test_a_cuda_graph_does_not_keep_an_old_float():
    torch.compiler.reset()
    fused = torch.compile(lambda w, alpha: opforge.split_k_reduce(w + 1, alpha=alpha) + 1, mode="reduce-overhead")
    for alpha in (0.5, 1.5, 2.5, 3.5, 4.5, 5.5):
        assert (fused(torch.ones(2, 64, device="cuda"), alpha) == 4 * alpha + 1).all()


def test_a_team_and_a_bound_launch_break_the_graph_and_run(rand):
    x = rand(2, 8)
    launch = opforge.get(PLAIN + "f32_f32_f32").bind(x)
    with opforge.Team.local(2) as team:
        broken = torch.compile(lambda x: team.allreduce(x * 2)[0] + launch(), backend="aot_eager")
        assert torch.equal(broken(x), 2 * x.sum(0) + x.sum(0))


def test_an_epilogue_with_dynamic_rows_an_updated_residual_and_strided_scales(rand, compiled):
    def layer(x, residual, weight):
        norm = {"norm": "rms", "norm_weight": weight, "normed": True, "constant": ("norm_weight",)}
        fp8 = {"out_dtype": "e4m3", "block": (1, 128), "scale_layout": "deepgemm"}
        r = opforge.epilogue(x, axis=0, residual=residual, residual_out=residual, **norm, **fp8)
        return r.out.float(), r.normed, r.scale_inv

    fused = compiled(layer)
    for m in (3, 5, 10):
        x, residual, weight = rand(2, m, 256), rand(m, 256), rand(256)
        copy = residual.clone()
        for got, expected in zip(fused(x, residual, weight), layer(x, copy, weight), strict=True):
            assert torch.equal(got, expected)
        assert torch.equal(residual, copy)
