"""Source to binary: NVRTC for a GPU, the system's C++ compiler for the emulator."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from opforge.errors import ArgumentError, CompileError, MissingToolError
from opforge.generator.render import Kernel
from opforge.manifest import nvrtc
from opforge.manifest.cache import cached, look_up, store
from opforge.manifest.compile_log import compiling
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
        options = [
            f"-arch=sm_{target}",
            "--std=c++17",
            *(f"--include-path={folder}" for folder in (*kernel.include_folders, nvrtc.headers())),
            "--device-as-default-execution-space",
            f"--fmad={'true' if kernel.lets_compiler_fuse else 'false'}",
            "--ptxas-options=-v",
            "--no-cache",  # A hit in the driver's own cache would leave the ptxas report out.
        ]
        with compiling([kernel], f"sm_{arch}"):
            cubin, log = nvrtc.compile_cubin(source, options)
            if cubin is None:
                raise CompileError(f"{kernel.symbol} does not compile for sm_{arch}", _errors(log))
        return log.encode() + b"\0" + cubin

    # The conversion to e2m1 is no part of a portable target. A cubin is for one architecture anyway, so it takes "a".
    target = f"{arch}a" if kernel.holds_e2m1 and arch >= 100 else arch
    source = f"{kernel.selection}#line 1\n{kernel.source}"
    key = f"nvrtc {nvrtc.version()} {target} {kernel.include_folders} {kernel.lets_compiler_fuse}\n{source}"
    report, _, code = cached(key, build).partition(b"\0")
    return Cubin(code, report.decode())


def host_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if shutil.which(command[0]) is None:
        raise MissingToolError(
            f"the host emulator needs a C++ compiler, and {command[0]} was not found; install one or set CXX"
        )
    return command


def compile_for_host(kernels: Sequence[Kernel]) -> bytes:
    """One library for them all, which `cached_for_host` then finds by any one of them."""
    source = "".join(
        [
            *(kernel.selection for kernel in kernels),
            *dict.fromkeys(f'#line 1 "kernel.cu"\n{kernel.source}' for kernel in kernels),
            *(f"OPFORGE_EXPORT({kernel.symbol})\n" for kernel in kernels),
        ]
    )
    cxx = _cxx()
    try:
        with compiling(kernels, "host"):
            library = cxx.library(source)
    except subprocess.CalledProcessError as error:
        raise CompileError(f"{kernels[0].symbol} does not compile for the emulator", _errors(error.stderr)) from None
    library_key = f"library {hashlib.sha256(library).hexdigest()}"
    store(library_key, library)
    for kernel in kernels:
        store(_host_key(cxx, kernel), library_key.encode())
    return library


def cached_for_host(kernel: Kernel) -> bytes | None:
    """A library that holds this kernel, and perhaps others."""
    library_key = look_up(_host_key(_cxx(), kernel))
    return None if library_key is None else look_up(library_key.decode())


def _cxx() -> Cxx:
    return Cxx(tuple(host_compiler()), nvrtc.headers())


def _host_key(cxx: Cxx, kernel: Kernel) -> str:
    return f"kernel {cxx.key()} {kernel.symbol}\n{kernel.source}"


def parse_arch(text: str) -> int:
    supported = nvrtc.supported_archs()
    for arch in supported:
        if text.strip().lower() in (f"sm_{arch}", str(arch)):
            return arch
    listed = ", ".join(f"sm_{arch}" for arch in supported)
    raise ArgumentError(f"arch is {text!r}; NVRTC {nvrtc.version()} compiles for {listed}")


def _errors(log: str) -> str:
    """A compiler's log from its first error on, cut to a screenful."""
    first = re.search(r"[\w./]+(\(\d+\)|:\d+:\d+): [a-z ]*error", log)
    return "\n".join(log[first.start() if first else 0 :].strip().splitlines()[:12])
