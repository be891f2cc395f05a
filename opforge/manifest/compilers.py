"""Source to binary: NVRTC for a GPU, the system's C++ compiler for the emulator."""

import io
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from opforge.errors import ArgumentError, CompileError, MissingToolError
from opforge.generator.render import Kernel
from opforge.manifest.cache import cached
from opforge.manifest.cxx import Cxx


@dataclass(frozen=True)
class Cubin:
    code: bytes
    report: str
    """What ptxas said."""

    @property
    def registers(self) -> int:
        return self._total(r"Used (\d+) registers")

    @property
    def static_shared_bytes(self) -> int:
        return self._total(r"(\d+) bytes smem")

    @property
    def spilled_bytes(self) -> int:
        return self._total(r"(\d+) bytes spill stores")

    def _total(self, pattern: str) -> int:
        return sum(map(int, re.findall(pattern, self.report)))


def compile_for_gpu(kernel: Kernel, arch: int) -> Cubin:
    def build() -> bytes:
        from cuda.core import Program, ProgramOptions

        options = ProgramOptions(
            name="kernel.cu",
            arch=f"sm_{arch}",
            std="c++17",
            include_path=[*kernel.include_folders, _headers("cudart")],
            device_as_default_execution_space=True,
            fma=kernel.lets_compiler_fuse,
            ptxas_options=["-v"],
            no_cache=True,  # A hit in the driver's own cache would leave the ptxas report out.
        )
        log = io.StringIO()
        try:
            code = Program(source, "c++", options).compile("cubin", logs=log).code
        except Exception as error:  # cuda.core does not export its error class.
            raise CompileError(f"{kernel.symbol} does not compile for sm_{arch}", _errors(str(error))) from None
        return log.getvalue().replace("\0", "").encode() + b"\0" + bytes(code)

    source = f"{kernel.selection}#line 1\n{kernel.source}"
    report, _, code = cached(
        f"nvrtc {nvrtc_version()} {arch} {kernel.include_folders} {kernel.lets_compiler_fuse}\n{source}", build
    ).partition(b"\0")
    return Cubin(code, report.decode())


def host_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if shutil.which(command[0]) is None:
        raise MissingToolError(
            f"the host emulator needs a C++ compiler, and {command[0]} was not found; install one or set CXX"
        )
    return command


def compile_for_host(kernels: Sequence[Kernel]) -> bytes:
    """One library for them all."""
    source = "".join(
        [
            *(kernel.selection for kernel in kernels),
            *dict.fromkeys(f'#line 1 "kernel.cu"\n{kernel.source}' for kernel in kernels),
            *(f"OPFORGE_EXPORT({kernel.symbol})\n" for kernel in kernels),
        ]
    )
    try:
        return Cxx(host_compiler(), Path(_headers("cudart"))).library(source)
    except subprocess.CalledProcessError as error:
        raise CompileError(f"{kernels[0].symbol} does not compile for the emulator", _errors(error.stderr)) from None


@cache
def nvrtc_version() -> str:
    from cuda.bindings import nvrtc

    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError:
        raise MissingToolError("NVRTC was not found; install the cuda-toolkit[nvrtc] package, version 13") from None
    return f"{major}.{minor}"


def parse_arch(text: str) -> int:
    from cuda.bindings import nvrtc

    version, (_, supported) = nvrtc_version(), nvrtc.nvrtcGetSupportedArchs()
    for arch in supported:
        if text.strip().lower() in (f"sm_{arch}", str(arch)):
            return int(arch)
    raise ArgumentError(f"arch is {text!r}; NVRTC {version} compiles for {', '.join(f'sm_{a}' for a in supported)}")


@cache
def _headers(package: str) -> str:
    from cuda.pathfinder import find_nvidia_header_directory

    folder = find_nvidia_header_directory(package)
    if folder is None:
        raise MissingToolError(f"CUDA's {package} headers were not found; install the cuda-toolkit[{package}] package")
    return str(folder)


def _errors(log: str) -> str:
    """A compiler's log from its first error on, cut to a screenful."""
    first = re.search(r"[\w./]+(\(\d+\)|:\d+:\d+): [a-z ]*error", log)
    return "\n".join(log[first.start() if first else 0 :].strip().splitlines()[:12])
