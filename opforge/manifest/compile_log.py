"""No compile comes as a surprise: each is logged, and OPFORGE_COMPILE=never forbids them."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opforge.errors import ArgumentError, CompileError
from opforge.generator.render import Kernel
from opforge.manifest.cache import cache_folder

_VARIABLE = "OPFORGE_COMPILE"
_LOG = logging.getLogger("opforge")


def may_compile() -> bool:
    setting = os.environ.get(_VARIABLE, "")
    if setting.lower() not in ("", "never"):
        raise ArgumentError(f"{_VARIABLE} is {setting!r}; set it to never, or leave it unset")
    return not setting


@contextmanager
def compiling(kernels: Sequence[Kernel], arch: str) -> Iterator[None]:
    """Stands around each run of a compiler. `arch` is as --arch spells it."""
    if not may_compile():
        kernel = kernels[0]
        raise CompileError(
            f"{kernel.symbol} is not in the cache, {cache_folder()}, and {_VARIABLE}=never forbids compiling it; "
            f"run: opforge build --kernels={kernel.operation} --configs={kernel.configuration} --arch={arch}"
            + (f" --entry={kernel.unlisted_entry}" if kernel.unlisted_entry else "")
        )
    start = time.perf_counter()
    yield
    symbols = ", ".join(kernel.symbol for kernel in kernels)
    _LOG.info("compiled %s for %s in %.2f s", symbols, arch, time.perf_counter() - start)


@contextmanager
def compiling_allowed() -> Iterator[None]:
    """For the command that fills the cache, which may well be run where the variable is set."""
    setting = os.environ.pop(_VARIABLE, None)
    try:
        yield
    finally:
        if setting is not None:
            os.environ[_VARIABLE] = setting
