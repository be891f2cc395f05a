"""Bugs planted in the real template, which the emulator must catch."""

import copy
import re

import pytest
from helpers import F32

import opforge
from opforge.generator.render import TEMPLATES
from opforge.manifest.operation import definition_of, named_configuration
from opforge.profiler.check import Selection, compile_all, run_checks
from opforge.runtime.device import open_device

REGISTERS, STAGED = "registers_t256_v4_r1_d4_cs", "staged_t128_v4_c32_d64_s5"
# Plain shared memory has no shadow, so only running the threads in both orders shows this race.
RACE = """__shared__ volatile float seen;
  if (threadIdx.x == 0) seen = 0;
  if (threadIdx.x == 1 && seen != 0) return;
  if (threadIdx.x == 2) seen = 1;
  if (!inside[0]) return;"""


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


def test_a_spill_is_a_fault(tmp_path):
    selection = planted(tmp_path, REGISTERS, "kPacks = Load::kAccesses / kDepth", "kPacks = 80")
    assert "spills" in next(compile_all(selection.kernels[:1], [90]))[0]
