"""Turns a command line written for cutlass_profiler into opforge's own."""

import re
from collections.abc import Collection

from opforge.cli import notice
from opforge.manifest.patterns import matching, split_patterns
from opforge.manifest.registry import MANIFEST, families
from opforge.profiler import gemm
from opforge.profiler.providers import is_registered
from opforge.profiler.space import NothingToRunError

_OTHER_NAMES = {
    "use_pdl": "--pdl",
    "function": "--operation",
    "operation_names": "--kernels",
    "sort-results": "--sort-results-flops-per-byte",
    "accum": "--accumulator-type",
    "D": "--output-type",
}
_IDLE_SWITCHES = {
    "initialization": "inputs are always filled",
    "initialization-enabled": "inputs are always filled",
    "verification-required": "every operation has a reference, and a wrong result always gives exit status 1",
    "error-on-no-match": "a pattern that matches nothing always gives exit status 1",
    "error-if-nothing-is-profiled": "a sweep in which nothing ran always gives exit status 1",
    "enable-kernel-performance-search": "every configuration is tried anyway",
    "enable-best-kernel-for-fixed-shape": "every configuration is tried anyway",
}
_IDLE_SETTINGS = {
    "verification-providers": "results are always held against the NumPy reference",
    "initialization-provider": "inputs are always filled on the host",
    "library-algo-mode": "cuBLAS and cuDNN are never called",
    "library-algos": "cuBLAS and cuDNN are never called",
    "allocations": "every array is on the device that runs the kernel",
    "compute-capability": "kernels are compiled for the device that runs them",
    "sm-count": "kernels are planned for the whole device",
    **gemm.IDLE_ARGUMENTS,
}
_IDLE_PROVIDERS = ("cublas", "cudnn", "host", "device")


def translate_flags(args: list[str], own_flags: Collection[str]) -> list[str]:
    """Respells flags, and drops with a notice those that can mean nothing here. `own_flags` always keep their sense."""
    spellings = {_key(name): flag for name, flag in _OTHER_NAMES.items()} | {_key(flag): flag for flag in own_flags}
    switches = {_key(name) for name in _IDLE_SWITCHES}
    reasons = {_key(name): reason for name, reason in (_IDLE_SWITCHES | _IDLE_SETTINGS).items()}
    translated = []
    skips_value = False
    for arg, following in zip(args, [*args[1:], ""], strict=False):
        flag, equals, value = arg.partition("=")
        key = _key(flag)
        if skips_value:
            skips_value = False
        elif not flag.startswith("--") or flag in own_flags:
            translated.append(arg)
        elif key in spellings:
            translated.append(spellings[key] + equals + value)
        elif key in reasons:
            notice(f"{flag} is ignored: {reasons[key]}")
            if not equals:
                skips_value = is_boolean(following) if key in switches else not following.startswith("--")
        else:
            translated.append(arg)
    return translated


def is_boolean(text: str) -> bool:
    return text.lower() in ("true", "false", "0", "1")


def _key(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def translate_kind(kind: str | None) -> str | None:
    if kind is None or kind.lower() in families() or not gemm.is_gemm_kind(kind):
        return kind
    notice(f"--operation={kind} stands for {gemm.REDUCTION_KIND}: opforge has a GEMM's reduction, and not the GEMM")
    return gemm.REDUCTION_KIND


def translate_patterns(patterns: list[str]) -> list[str]:
    """Replaces the names of GEMM kernels with those of their reductions."""
    operations = MANIFEST.find()
    own = [operation.name for operation in operations if gemm.is_gemm_name(operation.name)]
    gemms = [pattern for pattern in patterns if gemm.is_gemm_name(pattern) and not any(matching(own, pattern))]
    if not gemms:
        return patterns
    reductions = gemm.Reductions(operations)
    replacements = {pattern: [operation.name for operation in reductions.of(pattern)] for pattern in gemms}
    for pattern, names in replacements.items():
        if not names:
            raise NothingToRunError(f"{pattern!r} names a GEMM, and no reduction has its types")
    notice(f"GEMM kernels stand for their split-K reductions: {gemms[0]} for {', '.join(replacements[gemms[0]])}")
    return [name for pattern in patterns for name in replacements.get(pattern, [pattern])]


def translate_providers(text: str) -> str:
    """A list of idle providers alone is left to be refused, since it asks for nothing that can run."""
    providers = split_patterns(text.lower())
    kept = [provider for provider in providers if provider not in _IDLE_PROVIDERS or is_registered(provider)]
    if not kept or kept == providers:
        return text
    notice(f"--providers keeps only {', '.join(kept)}: the others have no such kernels")
    return ",".join(kept)


def translate_distribution(text: str) -> str:
    text, count = re.subn(r",\s*pnz[ABC]:[^,]*", "", text, flags=re.IGNORECASE)
    if count:
        notice("--dist's pnzA, pnzB and pnzC are ignored: they make a GEMM's operands sparse")
    return text


def element_names(text: str | None) -> list[str]:
    """The types in a list such as f16:column,f32. None at all if it allows any."""
    names = [item.partition(":")[0] for item in split_patterns((text or "").lower())]
    return [] if "*" in names else names
