"""Builds the emulator's libraries. What they all share, a header and the runtime, is compiled once."""

import platform
import re
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from opforge.generator.render import TEMPLATES, verbatim
from opforge.manifest.cache import cached, cached_file

_HEADER = TEMPLATES / "host" / "emulator.h"
_RUNTIME = TEMPLATES / "host" / "runtime.cpp"
_FLAGS = (
    "-std=c++17",
    "-fPIC",
    "-fvisibility=hidden",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    "-fno-asynchronous-unwind-tables",
    "-w",
    "-U_FORTIFY_SOURCE",  # A fortified _longjmp refuses to change stacks.
)
_KERNEL_FLAGS = ("-O1",)
# These passes take over a fifth of GCC's time, and make no kernel quicker. -O0 and -Og make some five times slower.
_GCC_KERNEL_FLAGS = (
    "-fno-dse",
    "-fno-forward-propagate",
    "-fno-thread-jumps",
    "-fno-tree-bit-ccp",
    "-fno-tree-dominator-opts",
    "-fno-tree-dse",
    "-fno-tree-pta",
)
# Reading the C++ library's symbols would be most of the link, and kernels use none.
_LIBRARIES = ("-nodefaultlibs", "-lm", "-lc", "-lgcc")


@dataclass(frozen=True)
class Cxx:
    """A C++ compiler. Where it fails, CalledProcessError holds its log in `stderr`."""

    command: tuple[str, ...]
    cuda_headers: Path

    def library(self, source: str) -> bytes:
        precompiled = self._precompiled_header()
        if precompiled is None:
            return self._link(source, _HEADER)
        try:
            return self._link(source, precompiled.with_suffix(""))  # The compiler adds the suffix.
        except subprocess.CalledProcessError:
            library = self._link(source, _HEADER)
            # The source is sound, so the precompiled header is damaged, or an older compiler's.
            with suppress(OSError):
                precompiled.unlink()
            return library

    def _precompiled_header(self) -> Path | None:
        def build(output: Path) -> None:
            self._runtime()  # The processes that wait for the header will find this too.
            self._run(*_kernel_flags(self.command), "-x", "c++-header", _HEADER, "-o", output)

        try:
            return cached_file(self.key(), ".gch", build)
        except subprocess.CalledProcessError:  # Such as on a full disk.
            return None

    def _link(self, source: str, header: Path) -> bytes:
        with tempfile.TemporaryDirectory(prefix="opforge-") as folder:
            source_file = Path(folder, "kernels.cpp")
            source_file.write_text(source, encoding="utf-8")
            runtime_file = Path(folder, "runtime.o")
            runtime_file.write_bytes(self._runtime())
            output = Path(folder, "kernels.so")
            inputs = "-include", header, source_file, runtime_file, *_LIBRARIES
            self._run(*_kernel_flags(self.command), "-shared", *inputs, "-o", output)
            return output.read_bytes()

    def _runtime(self) -> bytes:
        return cached(f"runtime {self.key()}", self._build_runtime)

    def _build_runtime(self) -> bytes:
        with tempfile.TemporaryDirectory(prefix="opforge-") as folder:
            output = Path(folder, "runtime.o")
            self._run("-O2", "-c", _RUNTIME, "-o", output)
            return output.read_bytes()

    def _run(self, *arguments: str | Path) -> None:
        command = [*self.command, *_FLAGS, f"-I{self.cuda_headers}", *arguments]
        subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)

    def key(self) -> str:
        """All that a build depends on, but for the kernels."""
        shared_source = [verbatim(f"host/{name}") for name in ("emulator.h", "runtime.h", "runtime.cpp")]
        system = platform.machine(), platform.libc_ver(), _cuda_version(self.cuda_headers)
        return repr((self, _FLAGS, _KERNEL_FLAGS, _GCC_KERNEL_FLAGS, _LIBRARIES, system, shared_source))


@cache
def _kernel_flags(command: tuple[str, ...]) -> tuple[str, ...]:
    banner = subprocess.run([*command, "--version"], capture_output=True, check=False).stdout
    is_gcc = b"Free Software Foundation" in banner
    return _KERNEL_FLAGS + _GCC_KERNEL_FLAGS if is_gcc else _KERNEL_FLAGS


@cache
def _cuda_version(headers: Path) -> list[bytes]:
    """An upgrade leaves the headers' path as it was, and GCC does not check a precompiled header against them."""
    return re.findall(rb"#define CUDART_VERSION .*", (headers / "cuda_runtime_api.h").read_bytes())
