import os
import subprocess
import sys

import pytest
from helpers import F32

import opforge
from opforge.errors import OpforgeError
from opforge.generator import render
from opforge.manifest import cache
from opforge.manifest.compilers import compile_for_gpu, compile_for_host
from opforge.manifest.operation import definition_of

CALL = "import numpy, opforge; assert (opforge.split_k_reduce(numpy.ones((2, 8), 'f')) == 2).all()"
NO_COMPILING = (
    "import subprocess, cuda.core, platform; platform.platform(); subprocess.run = cuda.core.Program = None; "
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPFORGE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def kernel():
    op = opforge.get(F32)
    return render.kernels(definition_of(op), op.configurations[0])[0]


def test_sixteen_processes_share_one_empty_cache(device, folder, python):
    processes = [subprocess.Popen([sys.executable, "-c", CALL], env=os.environ) for _ in range(16)]
    assert [process.wait() for process in processes] == [0] * 16
    python("-c", NO_COMPILING + CALL)


def test_a_truncated_entry_is_compiled_again(folder, kernel):
    whole = compile_for_gpu(kernel, 90)
    (entry,) = (path for path in folder.rglob("*") if path.is_file())
    entry.write_bytes(entry.read_bytes()[:-100])
    assert compile_for_gpu(kernel, 90).code == whole.code
    assert cache.cached("key", lambda: b"first") == cache.cached("key", lambda: b"second") == b"first"


def test_an_unusable_folder_gives_one_warning(folder, kernel):
    folder.write_text("a file, not a folder")
    with pytest.warns(UserWarning, match="cannot cache") as caught:
        assert compile_for_gpu(kernel, 90).registers and compile_for_gpu(kernel, 80).registers
    assert len(caught) == 1


@pytest.mark.parametrize("arch", [75, 80, 86, 89, 90, 100, 120])
def test_both_paths_compile_to_cubins_without_spills(arch):
    op = opforge.get("reduce_add_linear_combination_bf16_f32_bf16")
    for path in ("registers", "staged"):
        configuration = next(c for c in op.configurations if c.path == path)
        cubin = compile_for_gpu(render.kernels(definition_of(op), configuration)[1], arch)
        assert cubin.code.startswith(b"\x7fELF") and cubin.registers and not cubin.spilled_bytes


def test_no_cxx_compiler(kernel, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(OpforgeError, match=r"needs a C\+\+ compiler, and no-such-compiler was not found"):
        compile_for_host([kernel])
