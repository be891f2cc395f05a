"""Kinds of fault that any family could have, tried on each. A family's own file has those that turn on its values."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
from helpers import assert_same_bits, dtype, json_rows, random

import opforge
from opforge import Team
from opforge.generator import Tensor, element_type
from opforge.manifest.operation import definition_of
from opforge.runtime.device import open_device

gpu = pytest.mark.gpu


class Form(NamedTuple):
    """An operation on bf16 x of shape (2, m, n). `twice` is what its first output holds if x is all 2."""

    name: str
    twice: float
    keywords: Callable = dict
    beside: Callable = lambda x: {}
    """Further inputs, whose shapes follow from x's."""

    def __call__(self, x, **more):
        return opforge.get(self.name)(x, **self.keywords() | self.beside(x) | more)

    def first(self, x, **more):
        result = self(x, **more)
        return result[0] if isinstance(result, tuple) else result

    def bound_keywords(self):
        """With one team for all of a test's calls."""
        fixed = self.keywords()
        return self._replace(keywords=lambda: fixed)


def with_team(**others):
    return lambda: {"team": Team.local(2, timeout=20), **others}


def equal_lse(x):
    shape = tuple(x.shape[:-1])
    if isinstance(x, Tensor):
        return {"lse": Tensor.dense("f32", shape)}
    return {"lse": np.zeros(shape, np.float32) if isinstance(x, np.ndarray) else zero_on(x.device).expand(shape)}


@cache
def zero_on(device):
    """One for all calls, so that no stream has to wait for it to be filled."""
    return pytest.importorskip("torch").zeros((), device=device)


FORMS = {
    "split_k": Form("reduce_add_linear_combination_bf16_f32_bf16", 4),
    "axis_reduce": Form("axis_reduce_sum_bf16_f32_bf16", 4, lambda: {"axis": 0}),
    "cast": Form("cast_transpose_dbias_bf16_e4m3", 2),
    "blockwise": Form("quantize_transpose_vector_blockwise_bf16_e4m3", 256),
    "mxfp8": Form("reduce_add_linear_combination_mx_bf16_f32_e4m3", 256, lambda: {"scale_layout": "torch"}),
    "attention": Form("attention_merge_bf16_f32_bf16", 2, beside=equal_lse),
    "allreduce": Form("tile_sum_allreduce_bf16", 4, with_team()),
    "fused": Form("tile_split_k_allreduce_bf16_f32_bf16", 4, with_team(axis=0)),
}


@pytest.fixture(params=FORMS)
def form(request):
    return FORMS[request.param]


def shaped(form, x):
    """The fused form wants an axis of partitions after that of ranks."""
    return x[:, None] if form.name == FORMS["fused"].name else x


def twos(form, *shape):
    return shaped(form, np.full((2, *shape), 2, dtype("bf16")))


@pytest.fixture
def torch(monkeypatch):
    monkeypatch.delenv("OPFORGE_DEVICE")
    return pytest.importorskip("torch")


def test_an_offset_pointer_after_an_aligned_call_of_the_same_shape(device, form):
    form, x = form.bound_keywords(), twos(form, 8, 128)
    result = form(x)
    outputs = definition_of(opforge.get(form.name)).outputs
    arrays = {"x": x} | dict(zip(outputs, result if isinstance(result, tuple) else [result], strict=True))
    arrays = {name: array for name, array in arrays.items() if array is not None}
    for shifted in (None, *arrays):
        given = {
            name: np.zeros(a.size + 1, a.dtype)[int(name == shifted) :][: a.size].reshape(a.shape)
            for name, a in arrays.items()
        }
        given["x"][...] = 2
        form(given.pop("x"), **given)
        for name, array in given.items():
            assert_same_bits(array, arrays[name])
    assert_same_bits(arrays["out"], form.twice)


@pytest.mark.parametrize("layout", ["odd width", "column-major", "padded"])
def test_any_output_layout_leaves_its_neighbours_alone(device, form, layout):
    x = shaped(form, random((2, 3, 705 if layout == "odd width" else 5), "bf16"))
    expected = form.first(x)
    whole = np.full([extent + 3 for extent in expected.shape], 9, expected.dtype, "F" if "major" in layout else "C")
    out = whole[tuple(slice(1, -2) for _ in expected.shape)]
    assert_same_bits(form.first(x, out=out), expected)
    out[...] = 9
    assert (whole == 9).all()


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (1, 1)])
def test_degenerate_counts(device, form, shape):
    out = form.first(twos(form, *shape))
    assert (out.size == 0) == (0 in shape)
    assert_same_bits(out, form.twice)


def test_a_row_does_not_depend_on_the_batch(device, form):
    x = random((2, 4096, 24), "bf16")
    rows = [form.first(shaped(form, x[:, :count].copy())).reshape(-1, 24)[0] for count in (1, 255, 256, 4096)]
    for row in rows[1:]:
        assert_same_bits(row, rows[0])


def test_nan_and_infinity_stay_where_they_are(device, form):
    x = np.full((2, 1, 8), 2, dtype("bf16"))
    x[0, 0, :2] = np.nan, np.inf
    out = form.first(shaped(form, x)).astype(np.float32).reshape(-1, 8)[0]
    assert np.isnan(out[0]) and out[1] >= 448 and np.isfinite(out[2:]).all()


def test_offsets_past_32_bits_on_the_emulator(form, tmp_path):
    stride = 2**32 + 16
    sparse = np.memmap(tmp_path / "sparse", np.uint16, "w+", shape=2 * stride + 64).view(dtype("bf16"))
    for strides in ((2 * stride, 32, 2), (32, 2 * stride, 2)):
        x = np.lib.stride_tricks.as_strided(sparse.view(np.uint16), (2, 2, 16), strides).view(dtype("bf16"))
        x[...] = random(x.shape, "bf16")
        assert_same_bits(form.first(shaped(form, x)), form.first(shaped(form, x.copy())))


@pytest.mark.parametrize("shape", [(2**23 + 1, 8), (8, 2**23 + 1), (262141, 128)])
def test_no_grid_passes_the_limit_of_65535(form, shape):
    """Plans refuse such a grid. Running these on the emulator would take minutes; the next test runs them on a GPU."""
    definition, (m, n) = definition_of(opforge.get(form.name)), shape
    x = Tensor(element_type("bf16"), (2, m, n), (m * (n + 8), n + 8, 1))
    x = Tensor(x.element, (2, 1, m, n), (x.strides[0], 0, *x.strides[1:])) if form is FORMS["fused"] else x
    keywords = {name: value._seat.layout if name == "team" else value for name, value in form.keywords().items()}
    problem = definition.problem(x, **keywords, **form.beside(x))
    runnable = [c for c in definition.configurations if not definition.refusal(c, problem)]
    assert runnable and all(definition.plan(c, problem, open_device(None).target).launches for c in runnable)


def test_blockwise_scales_past_the_grid_limit(device):
    x = np.broadcast_to(np.float16(2), (262141, 4))
    result = opforge.quantize_blockwise(x, "e5m2", block=(128, 128), columnwise=False)
    assert (result.scale_inv[:, 0] == 2.0**-14).all() and (result.out.view(np.uint8) == 0x78).all()


@gpu
@pytest.mark.parametrize("shape", [(2**23 + 1, 8), (8, 2**23 + 1), (262141, 128), (32768, 65552)])
def test_extents_past_the_grid_limit_and_past_32_bits(torch, form, shape):
    x = torch.full((2, shape[0], shape[1] + 8), 2, dtype=torch.bfloat16, device="cuda")[:, :, : shape[1]]
    result = form(shaped(form, x))
    named = result._asdict() if isinstance(result, tuple) else {"out": result}
    for out in (named[name] for name in named.keys() & {"out", "out_t"}):
        bits = torch.tensor(form.twice).to(out.dtype).view(kind := torch.int8 if out.itemsize == 1 else torch.int16)
        assert [int(extreme) for extreme in out.view(kind).aminmax()] == [int(bits)] * 2
    del x, result, named, out
    torch.cuda.empty_cache()


def test_eight_new_threads_call_one_operation(device, form):
    op, keywords = opforge.Manifest().get(form.name), [form.keywords() for _ in range(8)]
    inputs = [shaped(form, random((2, 3, 64), "bf16", seed)) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = list(
            pool.map(lambda x, own: [op(x, **own, **form.beside(x)) for _ in range(5)][-1], inputs, keywords)
        )
    for x, result in zip(inputs, results, strict=True):
        assert_same_bits(result[0] if isinstance(result, tuple) else result, form.first(x))


@gpu
def test_graphs_and_two_streams_see_new_data_and_share_no_scratch(torch, form):
    form, graph = form.bound_keywords(), torch.cuda.CUDAGraph()
    x = shaped(form, torch.zeros(2, 3000, 136, dtype=torch.bfloat16, device="cuda"))

    def flat(result):
        arrays = [each for each in result if each is not None] if isinstance(result, tuple) else [result]
        return torch.cat([each.float().flatten() for each in arrays])

    with torch.cuda.graph(graph):
        replayed = form(x)
    for _ in range(100):
        x.normal_()
        graph.replay()
        assert torch.equal(flat(replayed), flat(form(x)))
    inputs, streams = (x, x + 1), (torch.cuda.Stream(), torch.cuda.Stream())
    expected = [flat(form(each)) for each in inputs]
    torch.cuda.synchronize()
    results = [form(inputs[n % 2], stream=streams[n % 2]) for n in range(100)]
    torch.cuda.synchronize()
    assert all(torch.equal(flat(result), expected[n % 2]) for n, result in enumerate(results))


LATE_PRODUCER = """
extern "C" __global__ void produce(unsigned short* x, int count) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (long long start = clock64(); clock64() - start < 20000000;) {}
  for (int i = threadIdx.x; i < count; i += blockDim.x) x[i] = 0x4000;
}"""


@gpu
def test_nothing_is_read_before_a_late_producer_has_finished(torch, form):
    """The emulator checks this on every launch."""
    cupy = pytest.importorskip("cupy")
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("pdl needs sm_90")
    x, stream = torch.zeros(2, 16, 256, dtype=torch.bfloat16, device="cuda"), cupy.cuda.Stream()
    launch = opforge.get(form.name).bind(shaped(form, x), **form.keywords(), **form.beside(x), pdl=True, stream=stream)
    torch.cuda.synchronize()
    with stream:
        cupy.RawKernel(LATE_PRODUCER, "produce")((1,), (256,), (np.uint64(x.data_ptr()), np.int32(x.numel())))
    result = launch()
    stream.synchronize()
    assert ((result[0] if isinstance(result, tuple) else result).float() == form.twice).all()


@gpu
def test_arrays_on_different_devices_are_refused(torch, form):
    x = shaped(form, torch.ones(2, 4, 8, dtype=torch.bfloat16, device="cuda"))
    with pytest.raises(ValueError, match="on GPU 0 and out on the host"):
        form(x, out=form.first(x).cpu())


@gpu
def test_arrays_on_a_gpu_that_is_not_current(torch, form):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(1):
        x, form = torch.full((2, 4, 8), 2.0, device="cuda").bfloat16(), form.bound_keywords()
    assert (form.first(shaped(form, x)).float() == form.twice).all() and torch.cuda.current_device() == 0


@gpu
@pytest.mark.parametrize(
    "flags",
    [
        "--operation=axis_reduce --outer=2048 --length=4096",
        "--operation=cast_transpose --m=2048 --n=2048",
        "--operation=attention_merge --tokens=128 --splits=16",
        "--operation=collective --m=128 --n=4096",
    ],
)
def test_a_cold_figure_stays_under_the_peak_rate(cli, monkeypatch, flags):
    monkeypatch.delenv("OPFORGE_DEVICE")
    cli(f"profile {flags} --configs=default --json=r.jsonl")
    rates = [
        row["bytes"] / row["runtime_ms"] / 1e6 / row["environment"]["peak_gb_per_s"] for row in json_rows("r.jsonl")
    ]
    assert max(rates, default=math.inf) < 1


@pytest.mark.parametrize("beta", [0, np.zeros(1, np.float32)])
def test_the_fused_form_reads_no_ignored_source_or_unwritten_slot(device, beta):
    workspace = np.array([1, np.nan, 2], np.float32).reshape(1, 3, 1, 1) + np.zeros((2, 3, 3, 8), np.float32)
    weights = np.broadcast_to(np.array([1, 0, 1], np.float32)[:, None], (2, 3, 3))
    with Team.local(2) as team:
        assert_same_bits(team.split_k_reduce(workspace, weights=weights, source=workspace[0, 1], beta=beta), 6)


def test_the_fused_form_adds_in_f32_and_saturates(device):
    with Team.local(2) as team:
        assert_same_bits(team.split_k_reduce(np.array([[[256], [1]], [[1], [-256]]], dtype("bf16"))), 2)
        halves = np.full((2, 1, 5), [448, 465, 1000, -np.inf, np.nan], np.float32) / 2
        assert_same_bits(team.split_k_reduce(halves, out_dtype="e4m3"), [448, 448, 448, -448, np.nan])
