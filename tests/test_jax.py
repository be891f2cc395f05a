import numpy as np
import pytest
from helpers import F32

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


def test_a_reduction_with_scratch_memory():
    assert opforge.reduce(jax.device_put(np.ones(100_000, "f"), jax.devices("cpu")[0]), "sum") == 100_000


def test_what_jax_does_not_allow_is_refused():
    w = jnp.ones((2, 8))
    with pytest.raises(ValueError, match="out is read-only"):
        split_k_reduce(w, out=jnp.ones(8))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(split_k_reduce)(w)
    with pytest.raises(TypeError, match="bind"):
        opforge.get(F32).bind(w)
