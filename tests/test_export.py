"""`opforge export`: C must launch what Python would, or refuse."""

import math
import random
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from drawing import draw_flags, draw_layout
from exported import DRIVER, STRICT, Library
from helpers import F32, FAULTY, PLAIN, exhaustive

import opforge
from opforge import export
from opforge.generator import Scalar, Tensor
from opforge.manifest import loader, nvrtc, tuning
from opforge.manifest.operation import definition_of
from opforge.profiler.runners import kernel_runner
from opforge.profiler.workspace import Workspace
from opforge.runtime.cards import CARDS
from opforge.runtime.device import open_device
from opforge.runtime.overlap import share_memory

EXAMPLES = Path(__file__).parent.parent / "examples"
TARGETS = [CARDS[name] for name in ("H200", "H100", "T4")]
OPERATIONS = [
    PLAIN + "f32_f32_f16",
    PLAIN + "f16_f16_f16",
    exhaustive(PLAIN + "cf32_cf32_cf32"),
    exhaustive(PLAIN + "s32_s32_s32"),
    PLAIN + "residual_rmsnorm_block128_bf16_f32_e4m3",
    exhaustive(PLAIN + "swiglu_nvfp4_bf16_f32_e2m1"),
    "axis_reduce_sum_bf16_f32_bf16",
    "cast_transpose_dbias_bf16_e4m3",
    exhaustive("quantize_transpose_rowwise_bf16_e4m3"),
    exhaustive("quantize_transpose_mx_bf16_e4m3"),
    exhaustive("attention_merge_bf16_f32_bf16"),
]
SCALARS = (0, -0.0, 1, 0.1, -2.5, 3, 6e-8, 1e-41, 65519.9, 65520, 1e39, math.inf, 2**31)
SCRATCH = 1 << 46


def whole(op, call):
    """With every output, as C passes them; or None if it is no valid call."""
    try:
        return call | dict(definition_of(op).problem(**call).tensors)
    except opforge.OpforgeError:
        return None


def drawn_calls(op, rng, count, most_elements=2**32):
    definition, calls = definition_of(op), []
    while len(calls) < count:
        call = whole(op, definition.example(**draw_flags(rng, op))) or {}
        tensors = {name: value for name, value in call.items() if isinstance(value, Tensor)}
        if tensors and max(math.prod(max(n, 1) for n in tensor.shape) for tensor in tensors.values()) < most_elements:
            for name in rng.sample(list(tensors), rng.choice((0, 0, 1))):
                call[name] = draw_layout(rng, tensors[name], not definition.writes(name), rng.random() < 0.5)
            calls += [call] if whole(op, call) else []
    return calls


def near(op, call, rng):
    """With one thing changed, which may well make it wrong."""
    scalars = [each.name for each in definition_of(op).operands if isinstance(each, Scalar)]
    if scalars and rng.random() < 0.3:
        return call | {rng.choice(scalars): rng.choice((*SCALARS, *[0.3 - 2j] * 3 * ("cf32" in op.name)))}
    name, tensor = rng.choice([item for item in call.items() if isinstance(item[1], Tensor)])
    old = rng.choice(tensor.shape or [1])
    new = max(rng.choice((old + 1, old - 1, old + 16, 2 * old, old // 2)), 0)

    def resized(each):
        return Tensor.dense(each.element, [new if n == old else n for n in each.shape], each.alignment)

    if rng.random() < 0.7:
        return {key: resized(value) if isinstance(value, Tensor) else value for key, value in call.items()}
    return call | {name: rng.choice((resized(tensor), draw_layout(rng, tensor, True, rng.random() < 0.5)))}


def addresses_of(call):
    tensors = {name: value for name, value in call.items() if isinstance(value, Tensor)}
    return {name: (place + 1 << 48) + tensor.alignment % 16 for place, (name, tensor) in enumerate(tensors.items())}


def pythons_launches(op, call, target):
    definition, addresses = definition_of(op), addresses_of(call) | {"scratch": SCRATCH}
    problem = definition.problem(**{name: value for name, value in call.items() if name != "config"})
    configuration = call.get("config") or tuning.tuned_or_default(definition, problem, target)
    plan = definition.plan(configuration, problem, target)
    for launch, kernel in zip(plan.launches, loader.plan_kernels(definition, configuration, plan), strict=True):
        packed, pointers = launch.entry.parameters.pack(launch.arguments)
        for offset, name in pointers:
            struct.pack_into("Q", packed, offset, addresses[name])
        pdl = target.arch >= 90 and launch.entry.waits
        yield kernel.symbol, (*launch.dimensions, launch.shared_bytes), launch.entry.cluster, pdl, bytes(packed)


def refusal_or_same_launches(library, op, call, target):
    refusal = library.run(op, library.arguments(op, call, addresses_of(call)), SCRATCH, 77)
    seen = library.take_launches()
    expected = [] if refusal else list(pythons_launches(op, call, target))
    assert len(seen) == len(expected), call
    for one, (*right, packed) in zip(seen, expected, strict=True):
        assert [one.symbol.decode(), tuple(one.geometry), one.cluster, one.pdl, one.stream] == [*right, 77], call
        assert bytes(one.arguments[: len(packed)]) == packed, call
    return refusal


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Exports calls for the stand-in driver, which has no use for real cubins."""
    monkeypatch.setattr(export, "compile_for_gpu", lambda kernel, arch: SimpleNamespace(code=b"\x7fELF"))

    def built(calls, targets=TARGETS[:1]):
        export.write_files(tmp_path, export.exported_files(calls, targets, "opforge"))
        return Library(tmp_path)

    return built


@pytest.mark.parametrize("name", OPERATIONS)
def test_c_launches_what_python_would_or_refuses(build, name):
    op, rng = opforge.get(name), random.Random(name)
    calls = drawn_calls(op, rng, 25)
    library, neighbours_served = build({op: calls}, TARGETS), 0
    for device, target in [*enumerate(TARGETS), (3, TARGETS[0])]:
        library.set("device", device)
        for call in calls:
            assert refusal_or_same_launches(library, op, call, target) is None
            for other in (near(op, call, rng) for _ in range(8)):
                neighbours_served += refusal_or_same_launches(library, op, other, target) is None
    assert neighbours_served >= 40


@pytest.mark.parametrize("exported", [0, 1])
def test_beta_may_be_zero_on_one_call_and_not_on_the_next(build, exported):
    op = opforge.get(F32)
    call = whole(op, definition_of(op).example(16, 512, 8, beta=1))
    library = build({op: [call | {"beta": exported}]})
    assert [refusal_or_same_launches(library, op, call | {"beta": beta}, TARGETS[0]) for beta in (0, 0.5)] == [None] * 2


def test_the_tuning_table_and_named_configurations_count(build, tmp_path, monkeypatch):
    op = opforge.get(F32)
    definition, (tuned, named) = definition_of(op), op.configurations[-2:]
    calls = [whole(op, definition.example(m, 512, 8)) for m in range(1, 200)]
    problem_class = definition.problem_class(definition.problem(**calls[20]))
    monkeypatch.setenv("OPFORGE_TUNING", str(tmp_path / "tuning.json"))
    tuning.add_winners(tuning.table_path(), [tuning.Winner(TARGETS[0].name, F32, problem_class, str(tuned), "", 1)])
    calls.append(calls[5] | {"config": named})
    library = build({op: calls})
    assert all(refusal_or_same_launches(library, op, call, TARGETS[0]) is None for call in calls)
    assert str(tuned) in next(pythons_launches(op, calls[20], TARGETS[0]))[0]


def test_a_wrong_call_is_a_status_with_a_clear_text(build):
    op, summed = opforge.get(F32), opforge.get("axis_reduce_sum_f32_f32_f32")
    call = whole(op, definition_of(op).example(16, 512, 8, beta=2))
    long = whole(summed, definition_of(summed).example(1, 1 << 20, 1))
    library, places = build({op: [call], summed: [long]}), addresses_of(call)

    def refusal(changes=None, **addresses):
        arguments = library.arguments(op, call | (changes or {}), {"bias": 256} | places | addresses)
        text = library.run(op, arguments)
        assert text == library.can_implement(op, arguments) and len(library.take_launches()) == (text is None)
        return text

    assert refusal() is None and refusal(source=places["out"]) is None
    assert refusal(out=None) == "out has a null pointer"
    assert refusal({"out": None}) == "out is missing: its pointer is null"
    assert refusal({"out": Tensor.dense("f32", (8192,))}) == "out has rank 1, and was exported with rank 2"
    assert "out (16, 511) by (511, 1)" in refusal({"out": Tensor.dense("f32", (16, 511))})
    assert "out holds f16" in refusal({"out": Tensor.dense("f16", (16, 512))})
    assert "limit" in refusal({"out": replace(call["out"], shape=(2**40, 2**40))})
    assert "not aligned" in refusal(out=places["out"] + 2)
    assert "workspace is aligned to 4 bytes" in refusal(workspace=places["workspace"] + 4)
    assert "out overlaps workspace" in refusal(out=places["workspace"] + 64)
    assert "very same array" in refusal(source=places["out"] + 64)
    assert "alpha is a number that its type" in refusal({"alpha": 1e60})
    assert refusal({"alpha": 2j}) == "alpha must be real"
    assert "axis has a value that was not exported" in refusal({"axis": 1})
    assert "bias is given" in refusal({"bias": call["out"]})
    assert "scale is set, and" in refusal({"scale": 2.0})
    assert "config" in refusal({"config": "other"})

    good, for_sum = library.arguments(op, call, places), library.arguments(summed, long, addresses_of(long))
    assert "must start from opforge_split_k_defaults()" in library.run(op, for_sum)
    assert "arguments are null" in library.run(op, None)
    assert "operation is null" in library.run(opforge.get(PLAIN + "f32_f32_f16"), good)
    assert f"needs {library.scratch_bytes(summed, for_sum)} bytes" in library.run(summed, for_sum)
    assert "scratch overlaps x" in library.run(summed, for_sum, addresses_of(long)["x"])
    library.set("device", 4)
    assert "NVIDIA L4 is sm_89, which was not exported" in library.run(op, good)
    library.set("has_context", 0)
    assert "no current CUDA context" in library.run(op, good)
    assert library.can_implement(op, good) is None and not library.take_launches()


def test_overlap_is_as_exact_as_in_python(build):
    op, rng = opforge.get(F32), random.Random(0)
    workspace, out = Tensor.dense("f32", (2, 3, 4)), Tensor.dense("f32", (3, 4))
    calls = [
        {"workspace": draw_layout(rng, workspace, True, False), "out": draw_layout(rng, out, False, False)}
        for _ in range(20)
    ]
    library, verdicts = build({op: calls}), []
    for call in calls * 20:
        places = {name: (1 << 20) + 16 * rng.randint(0, 12) + tensor.alignment % 16 for name, tensor in call.items()}
        verdicts.append(share_memory(call["workspace"], places["workspace"], call["out"], places["out"]))
        refusal = library.can_implement(op, library.arguments(op, call, places))
        assert refusal == ("out overlaps workspace; give it memory of its own" if verdicts[-1] else None)
    assert 40 < sum(verdicts) < 360


def test_the_same_bytes_each_time_and_two_prefixes_in_one_program(python, tmp_path):
    flags = ["-m", "opforge", "export", f"--plugin={EXAMPLES / 'row_scale.py'}", "--kernels=row_scale_f32", "--m=1:9"]
    for prefix, folder in (("a", "a"), ("a", "again"), ("b_", "b")):
        python(*flags, f"--prefix={prefix}", f"--output={folder}", "--arch=sm_90")
    assert (tmp_path / "a/a.c").read_bytes() == (tmp_path / "again/a.c").read_bytes()
    program = '#include "a/a.h"\n#include "b/b.h"\nint main() { return !a_get("row_scale_f32") || b_get("other"); }\n'
    (tmp_path / "main.cpp").write_text(program)
    subprocess.run(["cc", "-c", DRIVER, f"-I{nvrtc.headers()}"], cwd=tmp_path, check=True)
    subprocess.run(["c++", "-std=c++11", *STRICT, "main.cpp", "a/a.c", "b/b.c", "driver.o"], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "a.out"], check=True)


def test_names_stay_text():
    hostile = 'a"; */ ??/\n#error \\ é%s'
    assert export.c_text.string(hostile) == r'"a\042; \052/ \077\077/\012\043error \134 \303\251\045s"'
    assert export.c_text.remark(hostile) == 'a"; __ _____error _ __s'
    assert export.c_text.identifier("new") == "new_"
    with pytest.raises(ValueError, match="cannot be a name in C"):
        export.c_text.identifier("größe")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"--kernels={F32} '--prefix=a;b'", "--prefix is"),
        ("--kernels=tile_sum_allreduce_bf16", "a collective"),
        ("--kernels=* --ignore-kernels=tile_", "the limit is 512"),
        (f"--kernels={F32} --m=1:1000 --n=1:1000", "limit is 100,000"),
        (f"--kernels={F32} --alpha=1j", "is invalid"),
        (f"--kernels={F32} --arch=host", "cannot be exported"),
    ],
)
def test_a_wrong_export_writes_nothing(cli, flags, cause):
    assert cause in cli(f"export {flags} --output=out", 2).stderr and not Path("out").exists()


def test_a_family_with_no_operands_and_a_users_own_file_are_refused(cli, python):
    command = ["-m", "opforge", "export", "--output=."]
    assert "declares no operands" in python(*command, f"--plugin={FAULTY}", "--kernels=faulty", status=2).stderr
    Path("CMakeLists.txt").write_text("mine")
    assert "was not written by" in cli(f"export --kernels={F32} --output=.", 2).stderr
    assert [path.name for path in Path().iterdir()] == ["CMakeLists.txt"]


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_the_example(device, tmp_path):
    """The stand-in computes nothing, which the example must notice."""
    settings = [f"-DPython_EXECUTABLE={sys.executable}"]
    if device.is_host:
        stand_in = tmp_path / "libcuda.so"
        subprocess.run(["cc", "-shared", "-fPIC", DRIVER, f"-I{nvrtc.headers()}", "-o", stand_in], check=True)
        settings.append(f"-DCUDA_DRIVER_LIBRARY={stand_in}")
    subprocess.run(["cmake", "-S", EXAMPLES / "from_c", "-B", tmp_path / "build", *settings], check=True)
    subprocess.run(["cmake", "--build", tmp_path / "build"], check=True)
    done = subprocess.run([tmp_path / "build" / "from_c"], capture_output=True, text=True)
    assert (done.returncode, "65536 of 65536 sums are right" in done.stdout) == (device.is_host, not device.is_host)
    assert "sums are right" in done.stdout


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPERATIONS)
def test_c_gives_pythons_bits_from_eight_threads_and_under_capture(tmp_path, name):
    from cuda.bindings import driver

    op, gpu = opforge.get(name), open_device(0)
    definition, calls = definition_of(op), drawn_calls(op, random.Random(name), 96, 2**21)
    export.write_files(tmp_path, export.exported_files({op: calls}, [gpu.target], "opforge"))
    library = Library(tmp_path, has_real_driver=True)
    workspaces = [Workspace(gpu, definition, call) for call in calls]

    def outputs(workspace):
        gpu.synchronize()
        found = [
            (array.tobytes(), is_intact) for array, is_intact in (s.download() for s in workspace.outputs.values())
        ]
        workspace.reset_outputs()
        return found

    def prepared(workspace):
        addresses = {name: value.address for name, value in workspace.arguments[0].items() if hasattr(value, "address")}
        arguments = library.arguments(op, workspace.call, addresses)
        return arguments, gpu.allocate(library.scratch_bytes(op, arguments))

    def run_share(thread):
        with gpu.current():
            stream = int(driver.cuStreamCreate(1)[1])

            def launch():
                assert not any(library.run(op, one, scratch.address, stream) for one, scratch in launches[thread::8])

            if thread % 2:
                with gpu.graph(stream, launch) as replay:
                    replay()
                    gpu.wait_for(stream)
            else:
                launch()

    launches = list(map(prepared, workspaces))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run_share, range(8)))
    for workspace, from_c in zip(workspaces, list(map(outputs, workspaces)), strict=True):
        chosen = definition.choose(workspace.problem, gpu.target).configuration
        kernel_runner(workspace, definition, chosen, None)([0], 0)
        assert from_c == outputs(workspace), workspace.call
    assert ThreadPoolExecutor(1).submit(library.run, op, launches[0][0]).result().startswith("this thread has no")
