import numpy as np
import pytest
from helpers import F32, assert_same_bits, random

import opforge
from opforge import split_k_reduce

jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.fixture
def place(device):
    return jax.devices("cpu" if device.is_host else "gpu")[0]


@pytest.mark.parametrize("output", ["bf16", "e4m3"])
def test_the_result_is_a_jax_array_beside_the_input(place, output):
    out = split_k_reduce(
        jnp.ones((3, 4, 8), jnp.bfloat16, device=place), bias=jnp.ones(8, device=place), out_dtype=output
    )
    assert isinstance(out, jax.Array) and out.device == place and (np.asarray(out).astype("f") == 4).all()


def test_work_before_and_after_the_call_keeps_its_order(device, place):
    side = 64 if device.is_host else 4096
    slow = jax.jit(lambda x: jnp.stack([x @ x @ x * 0 + x] * 8))
    for value in range(1, 6):
        out = split_k_reduce(slow(jnp.full((side, side), float(value), device=place)))
        clobber = jnp.zeros((8, side, side), device=place)  # Would take the input's memory, if that were let go early.
        assert (out + clobber[0] == 8 * value).all()


CALLS = {
    "split-K": lambda x: split_k_reduce(x, alpha=0.5, bias=x[0, 0], activation="gelu", out_dtype="f16"),
    "scratch": lambda x: opforge.reduce(x.reshape(-1).repeat(128), "sum"),
    "epilogue": lambda x: opforge.epilogue(x, axis=0, residual=x[1], norm="rms", normed=True, eps=1e-3),
    "cast": lambda x: opforge.cast_transpose(x, scale=3.0, dbias=True),
    "blockwise": lambda x: opforge.quantize_blockwise(x, "e2m1", block=[1, 32]),
    "attention": lambda x: opforge.merge_attention(x, x[..., 0]),
    "empty": lambda x: split_k_reduce(x[:, :0]),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_inside_jit_and_outside_it_jax_gets_numpys_bits(place, call):
    x = random((3, 8, 64))
    expected = call(x)
    for function in (call, jax.jit(call)):
        got = function(jax.device_put(x, place))
        assert jax.tree.structure(got) == jax.tree.structure(expected)
        jax.tree.map(lambda ours, right: assert_same_bits(np.asarray(ours), right), got, expected)


def test_subnormals_survive(place):
    tiny = np.full((2, 8), 1e-40, "f")
    assert_same_bits(np.asarray(jax.jit(split_k_reduce)(jax.device_put(tiny, place))), 2 * tiny[0])


def test_a_long_chain_follows_new_inputs(place):
    """On a GPU, XLA replays this one as a graph."""

    @jax.jit
    def chain(x):
        for _ in range(12):
            x = opforge.epilogue(x, residual=x).out
        return x, opforge.reduce(x.repeat(256), "sum")

    results = [chain(jnp.full((4, 64), float(value), device=place)) for value in range(1, 6)]
    assert [(float(x[3, 63]), float(total)) for x, total in results] == [(v * 2**12, v * 2**28) for v in range(1, 6)]


def test_a_concrete_array_inside_jit(place):
    x = jnp.ones(8, device=place)
    assert jax.jit(lambda a: a + opforge.reduce(x, "sum"))(x)[0] == 9


def test_an_input_can_be_donated_straight_after(place):
    doubled = jax.jit(lambda a: a * 2, donate_argnums=0)
    for value in range(20):
        x = jnp.full(4096, float(value), device=place)
        most = opforge.reduce(x, "max")
        assert doubled(x)[0] == 2 * value and x.is_deleted() and most == value


def test_a_result_is_committed_only_if_its_input_was(place):
    with jax.default_device(place):
        x = jnp.ones(8)
        assert not opforge.reduce(x, "sum").committed and opforge.reduce(jax.device_put(x, place), "sum").committed


def test_a_scalar_may_be_traced_or_keep_changing(place):
    w = jnp.ones((2, 8), device=place)
    for workspace in (w, np.ones((2, 8), "f")):
        assert jax.jit(lambda alpha, workspace=workspace: split_k_reduce(workspace, alpha=alpha))(3)[0] == 6
    assert [split_k_reduce(w, alpha=alpha)[0] for alpha in range(20)] == list(range(0, 40, 2))
    programs = opforge.jax._program.cache_info().currsize
    assert split_k_reduce(w, alpha=77.5)[0] == 155 and opforge.jax._program.cache_info().currsize == programs
    with pytest.raises(ValueError, match="that f32 can hold"):
        split_k_reduce(w, alpha=1e60)


def test_an_amax_comes_back_raised(place):
    x, amax = jnp.full((4, 8), -3.0, device=place), jnp.full(1, 5.0, device=place)
    raised = jax.jit(lambda x, amax: opforge.cast_transpose(x, amax=amax).amax)
    assert (raised(x, amax), raised(2 * x, amax), amax) == (5, 6, 5)


def test_under_shard_map_a_result_varies_with_its_inputs(python):
    program = """
import jax, opforge
from jax.sharding import Mesh, PartitionSpec as P
def total(factor, x):
    return jax.lax.psum(factor * opforge.reduce(x, "sum"), "d")
sharded = jax.shard_map(total, mesh=Mesh(jax.devices(), "d"), in_specs=(P(), P("d")), out_specs=P())
print(jax.grad(sharded)(1.0, jax.numpy.arange(32.0)))
"""
    two_devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "OPFORGE_DEVICE": "host"}
    assert float(python("-c", program, **two_devices).stdout) == sum(range(32))


def test_vmap_is_right(place):
    x = jnp.arange(24.0, device=place).reshape(2, 3, 4)
    assert (jax.vmap(split_k_reduce, in_axes=1)(x) == x.sum(0)).all()


def test_other_libraries_arrays_and_teams_work_outside_jit(device, place):
    w, out = jnp.ones((2, 8), device=place), np.zeros(8, "f")
    assert split_k_reduce(w, bias=out + 1)[0] == 3
    if device.is_host:
        assert split_k_reduce(w, out=out) is out and out[0] == split_k_reduce(np.ones((1, 8), "f"), bias=w[0])[0] == 2
    with opforge.Team.local(2) as team:
        assert (team.allreduce(w) == 2).all()
        with pytest.raises(TypeError, match="cannot take team"):
            jax.jit(team.allreduce)(w)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda w: split_k_reduce(w, out=w[0]), "out is read-only"),
        (lambda w: split_k_reduce(np.ones((2, 8), "f"), out=w[0]), "out is read-only"),
        (lambda w: jax.jit(split_k_reduce)(w[0]), "workspace has shape"),
        (lambda w: split_k_reduce(w, config="none"), "no configuration"),
        (lambda w: jax.jit(lambda eps: opforge.epilogue(w, norm="rms", eps=eps))(0.1), "static argument"),
        (lambda w: jax.grad(lambda w: opforge.reduce(w, "sum"))(w), "no derivative"),
        (lambda w: opforge.reduce(w, "argmax"), "jax_enable_x64"),
        (lambda w: opforge.get(F32).bind(w), "bind"),
    ],
)
def test_what_jax_does_not_allow_is_refused(call, cause):
    with pytest.raises(opforge.OpforgeError, match=cause):
        call(jnp.ones((2, 8), device=jax.devices("cpu")[0]))
