"""The attention merge: its meaning, its bits, empty splits and bad calls."""

import math

import numpy as np
import pytest
from helpers import assert_same_bits, dtype, json_rows, random

import opforge
from opforge import merge_attention
from opforge.generator import Target
from opforge.manifest import loader
from opforge.manifest.operation import definition_of
from opforge.profiler.check import Selection, run_checks

BF16, F32 = "attention_merge_bf16_f32_bf16", "attention_merge_f32_f32_f32"
# One that works out every weight itself, one that shares them, and one that stages them.
EACH_KIND = ("registers_t256_v1_l1_r2_d4_cs", "registers_t128_v1_l16_r1_d16_cs", "staged_t128_v4_c16_d64")
VALUES, LSE = np.ones((2, 3, 8), np.float32), np.zeros((2, 3), np.float32)


def attend(scores, values):
    total = np.exp(scores).sum(-1)
    return np.einsum("...k,kd->...d", np.exp(scores), values) / total[..., None], np.log(total)


@pytest.mark.parametrize("base", ["e", 2])
def test_merged_splits_are_attention_over_all_the_keys(device, base):
    scores, values = random((3, 2, 50), "f64"), random((50, 24), "f64", 1)
    parts = [attend(scores[..., keys], values[keys]) for keys in np.split(np.arange(50), [1, 20, 27])]
    unit = 1 if base == "e" else math.log(2)
    split_values = np.stack([out for out, _ in parts], axis=1).astype("f")
    split_lse = np.stack([lse / unit for _, lse in parts], axis=1).astype("f")
    result = merge_attention(split_values, split_lse, axis=-3, base=base)
    out, lse = attend(scores, values)
    np.testing.assert_allclose(result.out, out, atol=2e-6)
    np.testing.assert_allclose(result.lse, lse / unit, atol=2e-6)


def test_every_configuration_gives_a_row_the_same_bits(device):
    op = opforge.get(BF16)
    definition = definition_of(op)
    loader.load(device, Selection(definition, op.configurations).kernels)
    for splits in (2, 7, 300):
        values, lse = random((splits, 3, 72), "bf16"), random((splits, 3), seed=1)
        values[1, 0], lse[1, 0] = np.nan, np.inf
        expected = op(values, lse)
        for configuration in op.configurations:
            for got, wanted in zip(op(values, lse, config=configuration), expected, strict=True):
                assert_same_bits(got, wanted)
    assert run_checks(device, Selection(definition, op.configurations)) == []


@pytest.mark.parametrize("name", ["attention_merge_f16_f32_f32", "attention_merge_f32_f32_f16"])
def test_other_types(device, name):
    op = opforge.get(name)
    assert run_checks(device, Selection(definition_of(op), op.configurations[:1])) == []


def test_a_row_does_not_depend_on_its_batch_layout_or_empty_splits(device):
    values, lse = random((5, 40, 3, 16)), random((5, 40, 3), seed=1)
    expected = merge_attention(values, lse)
    padding = [(1, 70), (0, 0), (0, 0)]
    padded = np.pad(values, [*padding, (0, 0)], constant_values=np.nan), np.pad(lse, padding, constant_values=-np.inf)
    for result, rows in (
        (merge_attention(values[:, 7, 2], lse[:, 7, 2]), (7, 2)),
        (merge_attention(np.asfortranarray(values), np.asfortranarray(lse)), ...),
        (merge_attention(values[:, ::-2], lse[:, ::-2]), slice(None, None, -2)),
        (merge_attention(*padded), ...),
    ):
        assert_same_bits(result.out, expected.out[rows])
        assert_same_bits(result.lse, expected.lse[rows])


@pytest.mark.parametrize("config", EACH_KIND)
def test_splits_are_added_in_index_order(device, config):
    values = np.ones((300, 4), np.float32)
    values[0], values[-1] = 2**24, -(2**24)  # Each 1 is lost, but in any other order some survive.
    assert_same_bits(merge_attention(values, np.zeros(300, np.float32), config=config).out, 0)


@pytest.mark.parametrize("config", EACH_KIND)
@pytest.mark.parametrize(
    ("values", "lse", "out", "merged_lse"),
    [
        ([1, np.nan, 3], [5, -np.inf, 5], 2, 6),
        ([np.inf, 1, 3], [np.inf, 5, 5], 2, 6),
        ([np.nan, np.inf, 1], [-np.inf, np.inf, -np.inf], 0, -np.inf),
        ([np.nan, 7, np.nan], [-200, 0.3, -3e38], 7, 0.3),
        ([1, 7, 1], [-3e38, 3e38, 0], 7, 3e38),
        ([1, 3, 1], [-3e38, -3e38, -np.inf], 2, -3e38),
        ([1, np.nan, 3], [5, 5, -np.inf], np.nan, 6),
        ([1, 2, 3], [0, np.nan, 0], np.nan, np.nan),
        ([1, 2, 3], [np.nan, -np.inf, np.inf], np.nan, np.nan),
        ([], [], 0, -np.inf),
    ],
)
def test_empty_splits_and_special_values(device, config, values, lse, out, merged_lse):
    values = np.repeat(np.array(values, np.float32)[:, None], 4, axis=1)
    result = merge_attention(values, np.array(lse, np.float32), base=2, config=config if len(lse) else None)
    assert_same_bits(result.out, out)
    assert_same_bits(result.lse, merged_lse)


def test_rows_with_no_columns_still_get_their_lse(device):
    result = merge_attention(VALUES[..., :0], LSE, base=2)
    assert result.out.shape == (3, 0)
    assert_same_bits(result.lse, 1)


def test_16_bit_values_are_added_in_f32(device):
    values = np.array([[256], [1], [1], [-256]], dtype("bf16"))
    assert_same_bits(merge_attention(values, np.zeros(4, np.float32)).out, 0.5)


def test_given_outputs_are_returned_and_set_the_type():
    out, lse_out = np.zeros((3, 8), np.float16), np.zeros(3, np.float32)
    result = merge_attention(VALUES, LSE, base=2, out=out, lse_out=lse_out)
    assert result.out is out and result.lse is lse_out
    assert (out == 1).all() and (lse_out == 1).all()


@pytest.mark.parametrize(
    ("keywords", "kind", "message"),
    [
        ({"values": VALUES.astype("d")}, TypeError, "values holds f64; merge_attention takes f32, f16, bf16"),
        ({"values": VALUES[0, 0], "lse": LSE[0, 0, ...]}, ValueError, "needs an axis of splits"),
        ({"lse": LSE.astype("e")}, TypeError, "lse holds f16"),
        ({"lse": None}, TypeError, "lse is"),
        ({"lse": LSE.T}, ValueError, r"lse has shape \(3, 2\); it must be \(2, 3\)"),
        ({"axis": -1}, ValueError, "cannot hold the splits"),
        ({"axis": 3}, ValueError, "axis 3 is out of range"),
        ({"axis": None}, TypeError, "pass an int"),
        ({"base": 10}, ValueError, 'base is 10; pass "e" or 2'),
        ({"base": [2]}, ValueError, "base is"),
        ({"out_dtype": "e4m3"}, TypeError, "gives f32, f16, bf16"),
        ({"out": VALUES[0]}, ValueError, "out overlaps values"),
        ({"lse_out": LSE[0]}, ValueError, "lse_out overlaps lse"),
        ({"lse_out": np.zeros((3, 1), "f")}, ValueError, "lse_out has shape"),
        ({"values": VALUES[..., :7], "config": EACH_KIND[2]}, ValueError, "4 elements of values at once"),
        (
            {"values": np.broadcast_to(VALUES[0, 0], (2**31, 8)), "lse": np.broadcast_to(LSE[0, 0], 2**31)},
            ValueError,
            "splits, and the limit is",
        ),
    ],
)
def test_a_wrong_call_names_its_cause(keywords, kind, message):
    with pytest.raises(kind, match=message) as caught:
        merge_attention(**{"values": VALUES, "lse": LSE} | keywords)
    assert isinstance(caught.value, opforge.OpforgeError)


@pytest.mark.parametrize("shape", [(1, 64, 32, 128), (1, 256, 8, 128), (8, 16, 32, 128), (4096, 2, 32, 128)])
def test_the_default_has_every_split_in_flight_and_none_to_spare(shape):
    definition = definition_of(opforge.get(BF16))
    problem = definition.problem(**definition.example(*shape))
    assert definition.choose(problem, Target("H200", 90, 132, 60 << 20)).configuration.depth == shape[1]


def test_it_is_profiled_beside_torch(cli):
    pytest.importorskip("torch")
    sizes = "--tokens=2 --splits=5 --heads=3 --head_dim=16 --base=e,2 --outermost=splits,tokens"
    cli(f"profile --kernels={F32} {sizes} --configs=default --providers=opforge,torch --json=r.jsonl")
    assert [row["disposition"] for row in json_rows("r.jsonl")] == ["passed"] * 8


def test_it_compiles_once_for_every_shape(device):
    torch = pytest.importorskip("torch")
    torch.compiler.reset()

    def merge(values, lse):
        result = merge_attention(values * 2, lse, axis=1, base=2, out_dtype=torch.float16)
        return result.out + 1, result.lse

    def inputs(*shape):
        place = "cpu" if device.is_host else "cuda"
        return torch.randn(shape, device=place), torch.randn(shape[:-1], device=place)

    fused = torch.compile(merge, fullgraph=True, dynamic=True, backend="aot_eager" if device.is_host else "inductor")
    fused(*inputs(5, 3, 2, 8))
    with torch.compiler.set_stance("fail_on_recompile"):
        arguments = inputs(7, 4, 6, 24)
        assert all(map(torch.equal, fused(*arguments), merge(*arguments)))
