"""Generated source as a folder of files, for other build systems and for review."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opforge.errors import ArgumentError
from opforge.generator import render
from opforge.manifest.files import replace_file
from opforge.manifest.registry import MANIFEST
from opforge.profiler.check import Selection

FORMAT, VERSION = "opforge-sources", 1
_INDEX = "manifest.json"


def generated_files(selections: Sequence[Selection]) -> dict[str, str]:
    files: dict[str, str] = {}
    operations = []
    for definition, configurations in selections:
        listed: list[dict[str, Any]] = []
        for configuration in configurations:
            stem = render.stem(definition, configuration)
            name = f"{definition.name}/{stem.removeprefix(f'{definition.name}_')}.cu"
            files[name] = render.render(definition, configuration)
            kernels = [{"symbol": f"{stem}_{e.name}", "threads": e.threads} for e in definition.entries(configuration)]
            source_hash = render.source_hash(definition, configuration)
            listed.append({"name": str(configuration), "file": name, "source_hash": source_hash, "kernels": kernels})
        operations.append(
            {"name": definition.name, "kind": MANIFEST.get(definition.name).kind, "configurations": listed}
        )
    files[_INDEX] = json.dumps({"format": FORMAT, "version": VERSION, "operations": operations}, indent=1) + "\n"
    return files


def differences(folder: Path, files: Mapping[str, str]) -> list[str]:
    found = []
    for name, text in files.items():
        if not (folder / name).is_file():
            found.append(f"missing: {name}")
        elif (folder / name).read_text(encoding="utf-8-sig", errors="replace") != text:
            found.append(f"differs: {name}")
    return found + [f"extra: {name}" for name in _sources_in(folder) if name not in files]


def write_files(folder: Path, files: Mapping[str, str]) -> None:
    """Files of an earlier run that are no longer generated go, and nothing else does."""
    stale = _listed_in(folder / _INDEX).intersection(_sources_in(folder)) - files.keys()
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        replace_file(folder / name, text.encode())
    for name in stale:
        (folder / name).unlink()


def _sources_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.glob("*/*.cu"))


def _listed_in(index: Path) -> set[str]:
    if not index.exists():
        return set()
    try:
        content = json.loads(index.read_bytes())
        if (content["format"], content["version"]) == (FORMAT, VERSION):
            return {listed["file"] for operation in content["operations"] for listed in operation["configurations"]}
    except (ValueError, KeyError, TypeError):
        pass
    raise ArgumentError(f"{index} was not written by this opforge; choose another folder, or remove that file")
