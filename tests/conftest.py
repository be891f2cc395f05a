import os
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from drawing import EXHAUSTIVE_CASES
from hypothesis import HealthCheck, settings

from opforge.cli import main
from opforge.runtime.device import open_device, why_no_gpu

ROOT = Path(__file__).parent.parent

runpy.run_path(ROOT / "tests" / "startup" / "sitecustomize.py")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, help="how many calls test_any_call.py draws")
    parser.addoption("--exhaustive", action="store_true", help="also run the slow host cases that are marked so")


def pytest_configure(config):
    if config.option.cases is None:
        config.option.cases = EXHAUSTIVE_CASES if config.option.exhaustive else 240
    examples = 100 if config.option.exhaustive else 40
    settings.register_profile(
        "seeded", max_examples=examples, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if reason := why_skipped(item, config.getoption("exhaustive")):
            item.add_marker(pytest.mark.skip(reason=reason))


def why_skipped(item, is_exhaustive):
    if item.get_closest_marker("gpu"):
        return why_no_gpu() and f"needs a GPU: {why_no_gpu()}"
    if item.get_closest_marker("as_in_check"):
        return "`make check` does this on the emulator"
    if item.get_closest_marker("exhaustive") and not is_exhaustive:
        return "needs --exhaustive"
    return None


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """One cache for the whole run, and none of the user's settings."""
    folder = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "OPFORGE_CACHE_DIR", str((folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "cache")
        )
        patch.setenv("OPFORGE_DEVICE", "host")
        patch.setenv("PYTHONPATH", str(ROOT / "tests" / "startup"), prepend=os.pathsep)
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        patch.setenv("OPENBLAS_NUM_THREADS", "1")  # Its threads spin as each new interpreter imports NumPy.
        for name in ("OPFORGE_TUNING", "SLURM_ARRAY_TASK_ID", "RANK"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Where NumPy arrays and commands run. On a GPU, arrays keep their strides and alignment."""
    if request.param == "gpu":
        monkeypatch.delenv("OPFORGE_DEVICE")
    return open_device(0 if request.param == "gpu" else None)


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def python(tmp_path):
    """Runs an interpreter of its own, for what a fresh process sees."""

    def run(*arguments, status=0, **environment):
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=os.environ | environment)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run
