"""The emulator catches bugs planted in the real template and in a cluster's kernel, and survives a fork."""

import copy
import re
from dataclasses import replace

import numpy as np
import pytest
from helpers import F32, assert_same_bits
from plugins import clustered

import opforge
from opforge.errors import DeviceError, UnsupportedError
from opforge.generator import Launch
from opforge.generator.render import TEMPLATES, Kernel, kernels
from opforge.manifest.operation import Operation, definition_of, named_configuration
from opforge.profiler.check import Selection, compile_all, run_checks
from opforge.runtime.device import open_device

REGISTERS, STAGED = "registers_t256_v4_r1_d4_cs", "staged_t128_v4_c32_d64_s5"
# Plain shared memory has no shadow, so only running the threads in both orders shows this race.
RACE = """__shared__ volatile float seen;
  if (threadIdx.x == 0) seen = 0;
  if (threadIdx.x == 1 && seen != 0) return;
  if (threadIdx.x == 2) seen = 1;
  if (!inside[0]) return;"""
# These bounds leave a thread 32 registers, for 64 values.
SPILL = """extern "C" __global__ void __launch_bounds__(1024, 2) reverse(volatile float* x) {
  float held[64];
  for (int i = 0; i < 64; ++i) held[i] = x[i + threadIdx.x];
  for (int i = 0; i < 64; ++i) x[i + threadIdx.x] = held[63 - i];
}"""

# In place of a team's epilogue, ranks outbid one another. One that sees amax fall reads out of bounds.
OUTBID = """if (threadIdx.x > 0 || blockIdx.y > 0) return;
  for (int round = 0; round < 1000000; ++round) {
    const float bid = __int_as_float(__float_as_int(load(p.amax)) + 1 + 100 * blockIdx.x);
    raise_amax(p.amax, 0, bid);
    if (load(p.amax) < bid) load((float*)nullptr);
  }"""


def planted(tmp_path, configuration, old, new):
    op, text = opforge.get(F32), (TEMPLATES / "split_k.cu.j2").read_text()
    text = text.replace('" ~ config.path ~ "', configuration.split("_")[0])
    text = re.sub(r'{% include "(.*)" %}', lambda found: (TEMPLATES / found[1]).read_text(), text)
    assert old in text
    definition = copy.copy(definition_of(op))
    definition.template = tmp_path / "planted.cu.j2"
    definition.template.write_text(text.replace(old, new))
    return Selection(definition, [named_configuration(op, configuration)])


@pytest.mark.parametrize(
    ("configuration", "old", "new", "fault"),
    [
        (STAGED, "__syncthreads();", "", "unwritten shared memory"),
        (REGISTERS, "if (!inside[0]) return;", RACE, "depends on thread order"),
        (STAGED, "__syncthreads();", "if (sums) __syncthreads();", "divergent barrier"),
        (STAGED, "__syncthreads();", "if (sums) __syncthreads();\n else __syncthreads();", "divergent barrier"),
        (REGISTERS, "partition = p.workspace;", "partition = p.workspace + 1;", "misaligned read of 16 bytes"),
        (REGISTERS, "k < count &&", "k <= count &&", "out-of-bounds read"),
        (REGISTERS, "(p.out + at.out,", "(p.out + at.out + N,", "out-of-bounds write"),
        (STAGED, "wait_for_copies<kStages - 2>", "wait_for_copies<kStages - 1>", "unwritten shared memory"),
        (STAGED, "stage % kStages", "stage % (kStages - 1)", "unwritten shared memory"),
        (STAGED, "stage % kStages", "stage", "past the end of shared memory"),
        (REGISTERS, "wait_for_producer();", "", "before wait_for_producer"),
        (REGISTERS, "if (left > 0)", "if (left > 1)", "elements differ"),
    ],
)
def test_a_planted_bug_is_caught(tmp_path, configuration, old, new, fault):
    faults = run_checks(open_device(None), planted(tmp_path, configuration, old, new))
    assert any(fault in found for found in faults), faults


def test_no_rank_lowers_the_amax_that_another_has_raised(tmp_path):
    definition = copy.copy(definition_of(opforge.get("tile_allreduce_epilogue_f32_f32_e4m3")))
    text = (TEMPLATES / definition.template).read_text()
    definition.template = tmp_path / "outbid.cu.j2"
    definition.template.write_text(text.replace("each_run(p);", OUTBID))
    amax = np.ones(1, np.float32)
    with opforge.Team.local(2) as team:
        Operation("collective", definition)(np.zeros((2, 1, 8), np.float32), amax=amax, team=team)
    assert amax[0] > 1


def test_a_spill_is_a_fault():
    (outcome,) = next(compile_all([(Kernel(SPILL, "reverse"), 90)]))
    assert "spills" in outcome.faults[0]


def normalise(x, mistake):
    manifest = opforge.Manifest()
    manifest.register(clustered.FAMILY)
    operation = manifest.get(clustered.NORMALISE.name)
    return operation(x, np.full(1, 3, "f"), clustered.NORMALISE.mistakes.index(mistake))


def test_a_clusters_blocks_share_their_sums_and_keep_their_own_memory(device):
    if device.target.arch < 90:
        pytest.skip("clusters need sm_90")
    x = np.random.default_rng(0).integers(-9, 10, (2, 3, 128)).astype("f")
    assert_same_bits(normalise(x, "none"), x * 3 / np.sqrt((x * x).sum(-1, keepdims=True)))


@pytest.mark.parametrize(("mistake", "fault"), clustered.FAULTS.items())
def test_a_mistake_in_a_cluster_is_caught(mistake, fault):
    with pytest.raises(DeviceError, match=fault):
        normalise(np.ones((1, 2, 128), "f"), mistake)


def test_a_clusters_kernel_compiles_for_gpus_with_and_without_clusters():
    pairs = [(kernel, arch) for kernel in kernels(clustered.NORMALISE, "only") for arch in (75, 90)]
    assert [outcome.faults for (outcome,) in compile_all(pairs)] == [[]] * len(pairs)


def test_a_cluster_that_no_gpu_could_launch_is_refused():
    with pytest.raises(UnsupportedError, match="1 to 8 blocks"):
        replace(clustered.ENTRY, cluster=9)
    with pytest.raises(UnsupportedError, match="multiple of its cluster"):
        Launch(clustered.ENTRY, (6,), {})


def test_libraries_take_turns_with_one_blocks_memory(python):
    code = """
import resource, sys
import numpy as np
import opforge

operation = opforge.get(sys.argv[1])
for configuration in operation.configurations[:8]:  # Each loads a library.
    assert (operation(np.ones((2, 4, 64), "f"), config=configuration) == 2).all()
    print(int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize())
"""
    first, *_, last = map(int, python("-c", code, F32).stdout.split())
    block_bytes = 75 << 20
    assert last - first < 3 * block_bytes


# The thread stops within its launch, or within the loading of its kernel, until the child has ended.
FORK = """
import os, signal, sys, threading
import numpy as np
import opforge
from opforge.runtime import emulator

def call():
    assert (opforge.split_k_reduce(np.ones((2, 8), "f")) == 2).all()

def stopping(*arguments):
    if not inside.is_set():
        inside.set()
        forked.wait()
    return method(*arguments)

inside = threading.Event()
forked = threading.Event()
method = getattr(emulator._Library, sys.argv[1])
setattr(emulator._Library, sys.argv[1], stopping)
threading.Thread(target=call).start()
inside.wait()
if os.fork() == 0:
    signal.alarm(60)
    call()
    os._exit(0)
_, status = os.wait()
forked.set()
sys.exit(os.waitstatus_to_exitcode(status))
"""


@pytest.mark.parametrize("method", ["call", "_load"])
def test_a_child_runs_though_another_thread_was_in_the_emulator_at_the_fork(python, method):
    python("-c", FORK, method)


def test_a_thread_can_compile_after_the_main_thread_has_ended(python):
    code = """
import threading, numpy as np
from opforge import split_k_reduce

def call():
    threading.main_thread().join()
    print(split_k_reduce(np.ones((2, 8), "f")).sum())

threading.Thread(target=call).start()
"""
    assert python("-c", code).stdout == "16.0\n"
