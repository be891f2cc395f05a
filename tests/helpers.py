import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import opforge
from opforge.generator import element_type
from opforge.manifest.operation import definition_of
from opforge.profiler.results import HEADER, Row
from opforge.profiler.verify import mismatches

PLAIN = "reduce_add_linear_combination_"
PLAIN_NAMES = [op.name for op in opforge.find(PLAIN) if op.kind == "split_k" and definition_of(op).core]
F32 = PLAIN + "f32_f32_f32"
FAULTY = Path(__file__).parent / "plugins" / "faulty.py"


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def as_in_check(*values):
    return pytest.param(*values, marks=pytest.mark.as_in_check)


def examples(count):
    """Hypothesis draws this many with --exhaustive, and fewer without."""
    return settings(max_examples=count * settings.default.max_examples // 100)


def numbered(operations, every):
    """A case for each operation's number, of which one in `every` runs without --exhaustive."""
    return [
        pytest.param(number, id=op.name, marks=[pytest.mark.exhaustive] if number % every else [])
        for number, op in enumerate(operations)
    ]


def dtype(name):
    return element_type(name).dtype


def random(shape, name="f32", seed=0):
    rng = np.random.default_rng(seed)
    values = rng.uniform(-4, 4, shape)
    return (values + 1j * rng.uniform(-4, 4, shape) if name.startswith("c") else values).astype(dtype(name))


def assert_same_bits(got, expected):
    expected = np.broadcast_to(np.asarray(expected, got.dtype), got.shape)
    assert not mismatches(got, expected).any(), f"{got} != {expected}"


def reference(op, **inputs):
    return definition_of(op).reference(**inputs)["out"]


def skip_unless_free(gigabytes):
    """For a test whose arrays are torch's, on the GPU."""
    torch = pytest.importorskip("torch")
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 1e9:
        pytest.skip(f"needs {gigabytes} GB of free GPU memory")


def each_member(team, device, call, ranks=None):
    """What each call returned or raised. On a GPU they go on streams of their own, and on the emulator on threads."""
    members = [team.member(rank) for rank in ranks or range(team.ranks)]
    streams = [None if device.is_host else pytest.importorskip("torch").cuda.Stream() for _ in members]
    device.synchronize()
    with ThreadPoolExecutor(len(members) if device.is_host else 1) as pool:
        futures = [pool.submit(call, member, stream) for member, stream in zip(members, streams, strict=True)]
    device.synchronize()
    return [future.exception() or future.result() for future in futures]


def json_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()[1:]]


def timed_row(microseconds, configuration="a", m=1, **changes):
    fields = {"device": "GPU X", "disposition": "passed", "noise": 0.002, "bytes": 1000 * m, "bytes_written": 100 * m}
    fields |= {"provider": "opforge", "operation": F32, "runtime_ms": microseconds / 1e3, "floor_ms": 0.001}
    return Row(
        1, kind="split_k", arguments={"m": m}, configuration=configuration, cache="cold", pdl=True, **fields | changes
    )


def write_rows(path, rows):
    Path(path).write_text(HEADER + "".join(row.line() for row in rows))
