"""Configuration to source text."""

import hashlib
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template, TemplateError

from opforge.errors import CompileError
from opforge.generator.contract import Definition, Entry
from opforge.generator.elements import E2M1

TEMPLATES = Path(__file__).parent.parent / "templates"


@dataclass(frozen=True)
class Kernel:
    """One entry of a rendered file: the unit that is compiled and cached."""

    source: str
    symbol: str
    include_folders: tuple[str, ...] = ()
    lets_compiler_fuse: bool = False
    operation: str = ""
    configuration: str = ""
    unlisted_entry: str = ""
    holds_e2m1: bool = False

    @property
    def selection(self) -> str:
        """Preprocessor lines that leave the file's other entries out."""
        return f"#define OPFORGE_SELECTED_ONLY\n#define OPFORGE_SELECTED_{self.symbol}\n"


def stem(definition: Definition, configuration: Any) -> str:
    """The identifier that names a rendered file, its namespace and its kernels."""
    return re.sub(r"\W", "_", f"{definition.name}_{configuration}", flags=re.ASCII)


@cache
def render(definition: Definition, configuration: Any) -> str:
    return _render(definition, configuration, stem(definition, configuration), definition.entries(configuration))


@cache
def _render_alone(definition: Definition, configuration: Any, entry: Entry) -> str:
    return _render(definition, configuration, _stem_alone(definition, configuration, entry), [entry])


def _stem_alone(definition: Definition, configuration: Any, entry: Entry) -> str:
    """The emulator joins files, so each needs a namespace of its own."""
    return f"{stem(definition, configuration)}_{zlib.crc32(entry.name.encode()):08x}"


def _render(definition: Definition, configuration: Any, namespace: str, entries: Sequence[Entry]) -> str:
    try:
        return _template(definition.template).render(
            op=definition,
            config=configuration,
            stem=namespace,
            tilers=definition.tilers(configuration),
            entries=entries,
            structs=list({entry.parameters.name: entry.parameters for entry in entries}.values()),
            headers=sorted({element.header for element in definition.elements if element.header}),
        )
    except (TemplateError, OSError) as error:
        raise CompileError(f"{definition.name}: template {definition.template} does not render: {error}") from None


def source_hash(definition: Definition, configuration: Any) -> str:
    return hashlib.sha256(render(definition, configuration).encode()).hexdigest()[:16]


def kernel(definition: Definition, configuration: Any, entry: Entry) -> Kernel:
    if entry.name in _listed_names(definition, configuration):
        source, namespace, unlisted = render(definition, configuration), stem(definition, configuration), ""
    else:
        source = _render_alone(definition, configuration, entry)
        namespace, unlisted = _stem_alone(definition, configuration, entry), entry.name
    options = tuple(definition.include_folders), definition.lets_compiler_fuse
    names = definition.name, str(configuration), unlisted
    return Kernel(source, f"{namespace}_{entry.name}", *options, *names, holds_e2m1=E2M1 in definition.elements)


@cache
def _listed_names(definition: Definition, configuration: Any) -> frozenset[str]:
    return frozenset(entry.name for entry in definition.entries(configuration))


def expression_probe(expression: str) -> Kernel:
    return Kernel(_template("common/expression.cu.j2").render(expression=expression), "probe")


def kernels(definition: Definition, configuration: Any) -> list[Kernel]:
    return [kernel(definition, configuration, entry) for entry in definition.entries(configuration)]


@cache
def verbatim(name: str) -> str:
    return (TEMPLATES / name).read_text(encoding="utf-8").rstrip()


_ENVIRONMENT = Environment(
    loader=FileSystemLoader(TEMPLATES),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)
_ENVIRONMENT.globals["verbatim"] = verbatim


@cache
def _template(name: str | Path) -> Template:
    if isinstance(name, Path):
        return _ENVIRONMENT.from_string(name.read_text(encoding="utf-8-sig"))
    return _ENVIRONMENT.get_template(name)
