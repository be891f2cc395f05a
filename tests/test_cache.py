import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import F32, exhaustive

import opforge
from opforge.errors import CompileError, OpforgeError
from opforge.generator import render
from opforge.manifest import cache
from opforge.manifest.compilers import compile_for_gpu, compile_for_host, host_compiler
from opforge.manifest.operation import definition_of

CALL = "import numpy, opforge; assert (opforge.split_k_reduce(numpy.ones((2, 8), 'f')) == 2).all()"
NO_COMPILING = "from opforge.manifest import cxx, nvrtc; cxx.Cxx._run = nvrtc.compile_cubin = None; "
NVRTC_12 = """
extern "C" int nvrtcVersion(int* major, int* minor) { *major = 12; *minor = 8; return 0; }
extern "C" int nvrtcCreateProgram() { return 1; }
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPFORGE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def kernel():
    op = opforge.get(F32)
    return render.kernels(definition_of(op), op.configurations[0])[0]


@pytest.mark.parametrize("count", [3, exhaustive(16)])
def test_processes_share_one_empty_cache(device, folder, python, count):
    processes = [subprocess.Popen([sys.executable, "-c", CALL], env=os.environ) for _ in range(count)]
    assert [process.wait() for process in processes] == [0] * count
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
        assert compile_for_host([kernel]).startswith(b"\x7fELF")
    assert sum("cannot cache" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("compiler", ["g++", exhaustive("clang++")])
def test_a_precompiled_header_is_replaced_only_if_it_is_at_fault(folder, kernel, compiler, monkeypatch):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(CompileError, match=r"kernel.cu:1:\d+: error.*no_such_type"):
        compile_for_host([replace(kernel, source="no_such_type x;\n")])
    (header,) = folder.rglob("*.gch")
    compile_for_host([kernel])
    os.truncate(header, header.stat().st_size // 2)
    library = compile_for_host([replace(kernel, source=kernel.source + "\n")])
    assert library.startswith(b"\x7fELF") and not header.exists()


def test_nobody_waits_for_ever_for_a_file_that_is_being_built(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_WAIT_SECONDS", 0)

    def build(path):
        assert cache.cached_file("key", ".txt", build) is None
        path.write_text("whole")

    assert cache.cached_file("key", ".txt", build).read_text() == "whole"
    assert cache.cached_file("key", ".txt", None).read_text() == "whole"


def test_old_files_make_room(folder):
    for number in range(6):
        path = cache.cached_file(str(number), ".txt", Path.touch)
        os.utime(path, (number, number))
    assert sorted(path.stat().st_mtime for path in folder.rglob("*.txt")) == [2, 3, 4, 5]


def test_nvrtc_13_is_used_after_a_library_has_loaded_12(folder, python, tmp_path):
    """As a CUDA 12 torch does at import."""
    (tmp_path / "old.cpp").write_text(NVRTC_12)
    flags = "-shared -fPIC -Wl,-soname,libnvrtc.so.12 old.cpp -o libnvrtc.so.12"
    subprocess.run([*host_compiler(), *flags.split()], cwd=tmp_path, check=True)
    preload = "import ctypes; ctypes.CDLL('./libnvrtc.so.12', ctypes.RTLD_GLOBAL); "
    compile_one = "import opforge; opforge.register_activation('size', cuda='fabsf(x)', reference=abs)"
    python("-c", preload + compile_one)


@pytest.mark.parametrize("arch", [75, 90, 120, *map(exhaustive, (80, 86, 89, 100))])
def test_every_path_compiles_to_cubins_without_spills(arch):
    op = opforge.get("reduce_add_linear_combination_bf16_f32_bf16")
    for path in ("registers", "shallow", "staged"):
        configuration = next(c for c in op.configurations if c.path == path)
        cubin = compile_for_gpu(render.kernels(definition_of(op), configuration)[1], arch)
        assert cubin.code.startswith(b"\x7fELF") and cubin.registers and not cubin.spilled_bytes


def test_no_cxx_compiler(kernel, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(OpforgeError, match=r"needs a C\+\+ compiler, and no-such-compiler was not found"):
        compile_for_host([kernel])


def test_each_compile_is_logged_with_its_time(folder, caplog):
    definition = definition_of(opforge.get(F32))
    kernel = render.kernels(definition, definition.configurations[0])[0]
    with caplog.at_level("INFO", "opforge"):
        compile_for_gpu(kernel, 90)
        compile_for_gpu(kernel, 90)
    (record,) = caplog.records
    assert re.fullmatch(rf"compiled {kernel.symbol} for sm_90 in \d+\.\d\d s", record.getMessage())


def test_with_compiling_forbidden_the_error_gives_the_command_that_mends_it(device, folder, python, monkeypatch):
    monkeypatch.setenv("OPFORGE_COMPILE", "never")
    message = python("-c", CALL, status=1).stderr.splitlines()[-1]
    assert re.search(rf"CompileError: {F32}_\w+ is not in the cache, .* OPFORGE_COMPILE=never", message)
    python("-m", *message.partition("run: ")[2].split())
    python("-c", CALL)


def test_a_misspelt_setting_does_not_allow_compiling(folder, monkeypatch):
    monkeypatch.setenv("OPFORGE_COMPILE", "nevr")
    with pytest.raises(ValueError, match="OPFORGE_COMPILE is 'nevr'"):
        compile_for_gpu(render.expression_probe("x"), 90)
