"""NVRTC 13, through its C interface.

cuda.bindings calls whichever NVRTC the process loaded first, and a CUDA 12 torch loads its own at import.
"""

import ctypes
import os
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from opforge.errors import MissingToolError, OpforgeError

_LIBRARY_NAME = "libnvrtc.so.13"


class Outcome(NamedTuple):
    cubin: bytes | None
    """None if the source does not compile."""
    log: str


def compile_cubin(source: str, options: Sequence[str]) -> Outcome:
    library = _library()
    program = ctypes.c_void_p()
    _call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        option_array = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
        status = library.nvrtcCompileProgram(program, len(options), option_array)
        log = _read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            return Outcome(None, log or _describe(status))
        return Outcome(_read(program, "CUBIN"), log)
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


@cache
def version() -> str:
    major = ctypes.c_int()
    minor = ctypes.c_int()
    _call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def supported_archs() -> list[int]:
    count = ctypes.c_int()
    _call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
    archs = (ctypes.c_int * count.value)()
    _call("nvrtcGetSupportedArchs", archs)
    return list(archs)


@cache
def headers() -> Path:
    """The folder of cuda_fp16.h and its kind. CUDA 13's wheels come before CUDA 12's, and those before a toolkit."""
    from cuda.pathfinder import find_nvidia_header_directory

    folder = find_nvidia_header_directory("cudart")
    if folder is None:
        raise MissingToolError("CUDA's headers were not found; install the cuda-toolkit[cudart] package, version 13")
    return Path(folder)


@cache
def _library() -> ctypes.CDLL:
    try:
        path = _installed_path()
        if path is None:
            return ctypes.CDLL(_LIBRARY_NAME)
        # NVRTC 13.0 opens this by name alone, which finds it only if it is loaded already.
        for builtins in path.parent.glob("libnvrtc-builtins.so.13.*"):
            ctypes.CDLL(str(builtins))
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise MissingToolError(
            f"NVRTC 13 was not found ({error}); install the cuda-toolkit[nvrtc] package, version 13"
        ) from None


def _installed_path() -> Path | None:
    """The wheel's library, or else that of the toolkit whose headers are used."""
    wheels = [Path(entry, "nvidia", "cu13") for entry in sys.path]
    for root in [*wheels, headers().parent]:
        for path in root.glob(f"lib*/{_LIBRARY_NAME}"):
            return path
    return None


def _read(program: ctypes.c_void_p, part: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{part}Size", program, ctypes.byref(size))
    content = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{part}", program, content)
    return content.raw


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise OpforgeError(f"{name} reports {_describe(status)}")


def _describe(status: int) -> str:
    describe = _library().nvrtcGetErrorString
    describe.restype = ctypes.c_char_p
    return describe(status).decode()
