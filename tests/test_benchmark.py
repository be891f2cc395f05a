"""`opforge.benchmark`, on each array library."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import dtype

import opforge
from opforge.profiler.callables import arrays

ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cupy")]


@pytest.fixture(params=["numpy", "torch", *ON_GPU])
def library(request):
    """`make` turns a NumPy array into one of the library's."""
    if request.param == "numpy":
        return SimpleNamespace(make=np.array, empty_like=np.empty_like, on_gpu=False)
    if request.param == "cupy":
        cupy = pytest.importorskip("cupy")
        return SimpleNamespace(make=cupy.array, empty_like=cupy.empty_like, on_gpu=True)
    torch, on_gpu = pytest.importorskip("torch"), request.param == "cuda"

    def make(x):
        return torch.tensor(x, device="cuda" if on_gpu else "cpu")

    return SimpleNamespace(make=make, empty_like=torch.empty_like, on_gpu=on_gpu)


def doubled(x):
    return x * 2


def normal(n):
    return np.random.default_rng().standard_normal(n, np.float32)


def run(candidates, inputs=normal, problems=None, **keywords):
    keywords = {"reference": doubled, "profiling_duration": 1, "floor": False} | keywords
    return opforge.benchmark(candidates, inputs, problems or {"n": 1 << 18}, **keywords)


def outcomes(rows):
    return {row["provider"]: (row["disposition"], row["runtime_ms"] is not None) for row in rows}


def test_rows_print_save_and_go_to_the_commands(library, cli):
    def inputs(m, n):
        return library.make(normal((m, n))), library.make(normal(n))

    candidates = {"mine": lambda x, w: w * x, "opforge": lambda x, w: x * w}
    problems = {"m": [64, 256], "n": 1024}
    rows = run(candidates, inputs, problems, reference="opforge", cache=("cold", "warm"), floor=True, tags={"rev": 7})
    assert [(row["arguments"]["m"], row["provider"], row["cache"]) for row in rows] == [
        (m, name, cache) for m in (64, 256) for name in candidates for cache in ("cold", "warm")
    ]
    assert {row["disposition"] for row in rows} == {"passed"} and all(row["runtime_ms"] > 0 for row in rows)
    first = rows[0]
    assert (first["bytes"], first["bytes_written"], first["tags"]) == (4096 * 129, 4096 * 64, {"rev": "7"})
    assert (first["device"] != "host", bool(first["floor_ms"]), first["status"]) == (*[library.on_gpu] * 2, "success")
    assert "m=256" in str(rows) and "mine runs at" in str(rows) and "<table>" in rows._repr_html_()
    rows.save("mine.jsonl")
    assert [json.loads(line) for line in Path("mine.jsonl").read_text().splitlines()[1:]] == rows
    assert "0 slower" in cli("compare mine.jsonl mine.jsonl").output
    cli("report mine.jsonl --output=r.html")
    assert "no winner" in cli("tune mine.jsonl", 1).stderr


@pytest.mark.parametrize("draw", [normal, lambda n: np.ones(n, np.float32)], ids=["random", "constant"])
def test_cheats_are_never_ranked(library, draw):
    kept = []

    def cached(x):
        kept[:] = kept or [x * 2]
        return kept[0]

    def one_wrong(x):
        y = x * 2
        y[77:78] *= 1.001
        return y

    cheats = {
        "returns nothing": lambda x: None,
        "returns its input": lambda x: x,
        "leaves its output empty": library.empty_like,
        "cached": cached,
        "copies its cache": lambda x, kept=[]: (kept or kept.append(x * 2) or kept)[0] + 0,
        "one wrong": one_wrong,
    }
    rows = run({"honest": doubled, **cheats, "last": doubled}, lambda n: library.make(draw(n)))
    assert {name for name, (_, is_timed) in outcomes(rows).items() if is_timed} == {"honest", "last"}
    assert {row["disposition"] for row in rows[1:-1]} == {"incorrect", "failed"}
    assert "1 of 262144 elements differ; result[77] is" in rows[-2]["status"]
    assert not any(f"the speed of {name}" in str(rows) for name in cheats)


@pytest.mark.gpu
@pytest.mark.parametrize("keywords", [{}, {"reference": None}, {"use_cuda_graphs": False}], ids=str)
def test_work_on_another_stream_is_an_error(keywords):
    torch = pytest.importorskip("torch")
    side = torch.cuda.Stream()

    def escapes(x):
        with torch.cuda.stream(side):
            return x * 2

    def partly(x):
        x[:1].clone()
        return escapes(x)

    def joins(x):
        side.wait_stream(torch.cuda.current_stream())
        y = escapes(x)
        torch.cuda.current_stream().wait_stream(side)
        return y

    rows = run({"escapes": escapes, "partly": partly, "joins": joins}, lambda n: torch.randn(n).cuda(), **keywords)
    assert [row["runtime_ms"] is not None for row in rows] == [False, False, True]
    assert all("another stream" in row["status"] for row in rows[:2])


@pytest.mark.gpu
def test_what_cannot_be_captured_is_timed_with_events():
    torch = pytest.importorskip("torch")
    candidates = {
        "reads back": lambda x: x * (2 + 0 * x[0].item()),
        "synchronises": lambda x: torch.cuda.synchronize() or x * 2,
        "draws": lambda x: x * 2 + 0 * torch.rand_like(x),
        "plain": doubled,
    }
    rows = run(candidates, lambda n: torch.randn(n, device="cuda"))
    assert set(outcomes(rows).values()) == {("passed", True)}
    assert ["timed with events" in row["status"] for row in rows[:2] + rows[3:]] == [True, True, False]


@pytest.mark.gpu
def test_cold_launches_rotate_inputs_and_what_is_allocated():
    torch, seen = pytest.importorskip("torch"), []

    def noting(x):
        y = x * 2
        seen.append((x.data_ptr(), y.data_ptr()))
        return y

    (row,) = run({"noting": noting}, lambda n: torch.randn(n, device="cuda"), {"n": 1 << 20})
    assert all(
        len(set(addresses)) * row["bytes"] >= 3 * row["environment"]["l2_bytes"]
        for addresses in zip(*seen, strict=True)
    )


def test_one_that_changes_its_inputs_spoils_nothing(library):
    def in_place(x):
        x *= 2
        return x

    def destroys(x):
        y = x * 2
        x[...] = 0
        return y

    own = library.make(normal(1 << 18))
    before = own + 0
    with np.errstate(over="ignore"):
        rows = run({"in place": in_place, "destroys": destroys, "plain": doubled}, lambda n: own, reference=destroys)
    assert set(outcomes(rows).values()) == {("passed", True)} and (own == before).all()


def test_an_array_that_the_user_keeps_is_left_as_it_was():
    answer = np.full(8, 2, np.float32)
    rows = run(
        {"right": doubled, "stored": lambda x: answer}, lambda: np.ones(8, "f"), [{}], reference=lambda x: answer
    )
    assert outcomes(rows) == {"right": ("passed", True), "stored": ("incorrect", False)} and (answer == 2).all()


@pytest.mark.parametrize("is_verified", [True, False])
def test_a_candidate_may_write_part_of_an_array_that_it_keeps(library, is_verified):
    cache = library.make(np.ones((4, 8), np.float32))

    def updates(x):
        cache[0] = x
        return cache

    rows = run({"updates": updates}, lambda: library.make(normal(8)), [{}], reference=updates if is_verified else None)
    assert outcomes(rows) == {"updates": ("passed" if is_verified else "not_verified", True)} and (cache[1:] == 1).all()


def test_a_copied_result_is_found_or_owned_up_to_when_inputs_are_seeded(library):
    def seeded(kind):
        return lambda: library.make((4 * np.random.default_rng(0).standard_normal(64)).astype(kind))

    def normed(x):
        return x / (x * x).mean() ** 0.5

    copies = {"copies": lambda x, kept=[]: (kept or kept.append(normed(x)) or kept)[0] + 0}
    rows = run({"honest": normed, **copies}, seeded(np.float32), [{}], reference=normed)
    assert outcomes(rows) == {"honest": ("passed", True), "copies": ("incorrect", False)}
    (row,) = run({"honest": doubled}, seeded(np.int32), [{}])
    assert row["disposition"] == "passed" and "an earlier result would pass too" in row["status"]


@pytest.mark.parametrize(
    ("reference", "candidate", "disposition"),
    [
        (lambda x: np.where(x > 1, x, -1e9), lambda x: np.where(x > 1, 0 * x, -1e9), "incorrect"),
        (lambda x: (1 + abs(x)).astype(dtype("e8m0")), lambda x: (1e-30 + 0 * x).astype(dtype("e8m0")), "incorrect"),
        (lambda x: np.exp(x).astype(np.float16), np.exp, "passed"),
    ],
    ids=["masked", "e8m0", "coarser reference"],
)
def test_the_default_tolerance_is_not_misled(reference, candidate, disposition):
    assert run({"it": candidate}, problems={"n": 512}, reference=reference)[0]["disposition"] == disposition


def test_what_goes_wrong_is_a_row_that_names_the_cause():
    candidates = {
        "raises": lambda x: 1 / 0,
        "shape": lambda x: (x * 2)[None],
        "count": lambda x: (x * 2, x),
        "text": lambda x: "done",
        "right": lambda x: (x * 2, None),
    }
    rows = run(candidates, problems={"n": [8, -1]})
    assert [(row["disposition"], row["status"]) for row in rows[:6]] == [
        ("failed", "ZeroDivisionError: division by zero"),
        ("incorrect", "result has shape (1, 8), and the reference's has (8,)"),
        ("incorrect", "its result has 2 arrays, and the reference's has 1"),
        ("failed", "it returned a str; it must return an array, or a tuple of them"),
        ("passed", "success"),
        ("invalid_problem", "inputs failed: ValueError: negative dimensions are not allowed"),
    ]
    assert "the reference failed" in run({"right": doubled}, reference=lambda x: x.no_such)[0]["status"]
    assert outcomes(run({"right": doubled}, reference=None)) == {"right": ("not_verified", True)}
    assert outcomes(run({"number": lambda x: float(x[0])}, reference=None)) == {"number": ("not_verified", True)}
    assert "verifies nothing" in run({"nan": lambda x: x * np.nan}, reference="nan")[0]["status"]


@pytest.mark.parametrize(
    ("name", "error"), [("bf16", 0.05), ("f16", 0.006), ("f32", 1e-4), ("f64", 1e-10), ("cf32", 1e-4)]
)
def test_the_default_tolerance_suits_the_results_type(name, error):
    def total(x):
        return x.sum(1)

    def off_by(relative):
        return lambda x: (total(x) * (1 + relative)).astype(dtype(name))

    def inputs():
        return np.random.default_rng(0).standard_normal((50, 64))

    candidates = {"rounded": off_by(0), "off": off_by(error)}
    assert [row["disposition"] for row in run(candidates, inputs, [{}], reference=total)] == ["passed", "incorrect"]
    assert [row["disposition"] for row in run(candidates, inputs, [{}], reference=total, rtol=2 * error)] == [
        "passed"
    ] * 2


def test_integers_are_exact_and_numbers_count_as_results():
    def inputs():
        return np.random.default_rng().integers(2**60, 2**61, 9)

    rows = run({"exact": lambda x: x.max(), "off": lambda x: int(x.max()) + 1}, inputs, [{}], reference=np.max)
    assert [row["disposition"] for row in rows] == ["passed", "incorrect"]


def test_bytes_overrides_the_count():
    assert [run({"a": doubled}, bytes=lambda n: n)[0][key] for key in ("bytes", "bytes_written")] == [1 << 18, 1 << 17]
    assert [run({"a": doubled}, bytes=lambda n: (5, 2))[0][key] for key in ("bytes", "bytes_written")] == [7, 2]


def test_copies_keep_strides_alignment_and_identity(library):
    x = library.make(normal((6, 10)))[1:, 1::2].T
    copy, number, nested = arrays.copied((x, 3, {"again": [x]}))
    kind = arrays.of(x)
    assert kind.address(copy) != kind.address(x) and kind.address(copy) % 16 == kind.address(x) % 16
    assert kind.strides(copy) == kind.strides(x) and (copy == x).all() and number == 3 and nested["again"][0] is copy


def test_torchs_own_types_and_gradients():
    torch = pytest.importorskip("torch")

    def passes(x, w):
        y = (x * w).bfloat16()
        return y, y.to(torch.float8_e4m3fn), *torch.autograd.grad(y.sum(), x), y.sum(), y > 0

    def inputs(dtype):
        return torch.randn(4, 8, dtype=dtype, requires_grad=True), torch.randn(8).expand(4, 8)

    (row,) = run({"passes": passes}, inputs, {"dtype": torch.float16}, reference="passes")
    assert (row["status"], row["disposition"], row["arguments"]) == ("success", "passed", {"dtype": "torch.float16"})


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"candidates": {}}, "no candidates"),
        ({"candidates": [doubled]}, "pass a dict"),
        ({"candidates": {"a": 3}}, "a string and a callable"),
        ({"problems": {"k": 1}}, r"inputs\(n\) does not take the problem \{'k': 1\}"),
        ({"problems": {"n": []}}, "no problems"),
        ({"problems": {"n": range(10**12)}}, "too many problems"),
        ({"problems": [3]}, "a list of dicts"),
        ({"inputs": np.ones(3)}, "pass a function"),
        ({"reference": "b"}, "no candidate is named 'b'"),
        ({"rtol": -1}, "rtol is -1"),
        ({"cache": "hot"}, "cache is 'hot'"),
        ({"bytes": lambda m: m}, r"bytes\(m\) does not take"),
    ],
)
def test_a_wrong_call_names_its_cause(keywords, cause):
    with pytest.raises(opforge.OpforgeError, match=cause):
        opforge.benchmark(**{"candidates": {"a": doubled}, "inputs": normal, "problems": {"n": 8}} | keywords)
