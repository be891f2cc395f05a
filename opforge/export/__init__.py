"""Operations as plain C, with their kernels inside: the traces of Python's dispatch, printed in another language."""

import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jinja2 import Environment, FunctionLoader, StrictUndefined

from opforge import __version__
from opforge.errors import ArgumentError
from opforge.export import c_text, tables
from opforge.export.arguments import MOST_RANK, Struct, struct_of
from opforge.export.covering import Calls, Exported, cover
from opforge.generator import Target
from opforge.generator.elements import ELEMENT_TYPES
from opforge.generator.render import TEMPLATES, Kernel
from opforge.manifest.compilers import compile_for_gpu
from opforge.manifest.files import replace_file
from opforge.manifest.loader import core_count
from opforge.manifest.operation import Operation

MOST_KERNELS = 512
_MARK = "Written by `opforge export`"


def exported_files(calls: Mapping[Operation, Calls], targets: Sequence[Target], prefix: str) -> dict[str, str]:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", prefix):
        raise ArgumentError(f"--prefix is {prefix!r}; use a letter, then up to 39 letters, digits and underscores")
    prefix = prefix.rstrip("_")
    archs = {target.arch for target in targets}
    _require_few_kernels(len(calls) * len(archs))
    operations = cover(calls, targets)
    kernels = list(dict.fromkeys(kernel for operation in operations for kernel in operation.kernels))
    _require_few_kernels(len(kernels))
    structs = {kind: struct_of(kind, operations) for kind in dict.fromkeys(each.kind for each in operations)}
    with ThreadPoolExecutor(core_count()) as pool:
        cubins = list(pool.map(lambda pair: compile_for_gpu(*pair).code, kernels))
    context = _context(operations, structs, targets, kernels, cubins)
    templates = {f"{prefix}.h": "header.h.j2", f"{prefix}.c": "source.c.j2", "CMakeLists.txt": "CMakeLists.txt.j2"}
    return {name: _render(prefix, template, context) for name, template in templates.items()}


def write_files(folder: Path, files: Mapping[str, str]) -> None:
    for path in (folder / name for name in files):
        if path.exists() and _MARK.encode() not in path.read_bytes()[:200]:
            raise ArgumentError(f"{path} was not written by opforge export; choose another folder, or remove that file")
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        replace_file(folder / name, text.encode())


def _require_few_kernels(count: int) -> None:
    if count > MOST_KERNELS:
        raise ArgumentError(f"the export needs {count:,} kernels or more; the limit is {MOST_KERNELS}, so make several")


def _context(
    operations: Sequence[Exported],
    structs: Mapping[str, Struct],
    targets: Sequence[Target],
    kernels: Sequence[tuple[Kernel, int]],
    cubins: Sequence[bytes],
) -> dict[str, Any]:
    launches = [plan.trace.plan.launches for operation in operations for form in operation.forms for plan in form.plans]
    return {
        "mark": f"{_MARK}, version {__version__}",
        "operations": operations,
        "structs": structs,
        "targets": targets,
        "kernels": kernels,
        "kernel_numbers": {kernel: number for number, kernel in enumerate(kernels)},
        "cubins": cubins,
        "types": ELEMENT_TYPES,
        "most_rank": MOST_RANK,
        "most_operands": max(len(operation.operands) for operation in operations),
        "most_launches": max(1, *map(len, launches)),
        "most_argument_bytes": max((one.entry.parameters.packed_size for each in launches for one in each), default=8),
    }


def _render(prefix: str, template: str, context: Mapping[str, Any]) -> str:
    """The templates are written for the prefix opforge. It is replaced before any name of a user's comes in."""

    def load(name: str) -> str:
        text = (TEMPLATES / "export" / name).read_text(encoding="utf-8")
        text = re.sub(r"\bopforge_", f"{prefix}_", text)
        return re.sub(r"\bOPFORGE_", f"{prefix.upper()}_", text)

    environment = Environment(
        loader=FunctionLoader(load),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"string": c_text.string, "remark": c_text.remark, "words": c_text.words}
    return environment.get_template(template).render(context, prefix=prefix, tables=tables)
