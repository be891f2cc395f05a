from importlib.util import find_spec

import pytest
from helpers import PLAIN, assert_same_bits

import opforge
from opforge.generator import render
from opforge.manifest import loader
from opforge.manifest.compilers import compile_for_gpu
from opforge.manifest.operation import definition_of
from opforge.profiler.check import Selection
from opforge.profiler.runners import kernel_runner
from opforge.profiler.workspace import Workspace
from opforge.runtime.device import open_device

pytestmark = pytest.mark.skipif(not find_spec("cutlass_library"), reason="needs nvidia-cutlass")

REAL = ["f32_f32_f16", "f32_f32_f32", "f32_f32_bf16", "f16_f16_f16", "f64_f64_f64"]
CASES = [(t, *scalars) for t in REAL for scalars in ((1, 0), (1.3, 0), (1.3, 0.7))] + [("cf32_cf32_cf32", 1, 0)]


@pytest.mark.exhaustive
def test_the_cutlass_kernel_compiles():
    peer = definition_of(opforge.get(PLAIN + REAL[0])).peer("cutlass")
    assert compile_for_gpu(render.kernels(peer, peer.configurations[0])[0], 90).registers


@pytest.mark.gpu
@pytest.mark.parametrize(("types", "alpha", "beta"), CASES)
def test_every_configuration_gives_cutlass_bits(types, alpha, beta):
    definition, gpu = definition_of(opforge.get(PLAIN + types)), open_device(0)
    loader.load(gpu, Selection(definition, definition.configurations).kernels)

    def result(workspace, subject, configuration):
        workspace.reset_outputs()
        kernel_runner(workspace, subject, configuration, None)([0], 0)
        return workspace.slots["out"].download()[0]

    for shape in ((137, 520, 19), (9, 24, 333)):
        workspace = Workspace(gpu, definition, definition.example(*shape, alpha, beta))
        theirs = result(workspace, definition.peer("cutlass"), definition.peer("cutlass").configurations[0])
        for configuration in definition.configurations:
            assert_same_bits(result(workspace, definition, configuration), theirs)
