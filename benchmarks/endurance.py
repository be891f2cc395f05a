"""Long runs over all families: random calls are right and clean."""

import subprocess
import sys

from benchmarks.command.cli import main
from benchmarks.record import check
from benchmarks.sanitize import sanitize

CASES = 20_000


def random_calls() -> None:
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        "gpu",
        "-n",
        "6",
        "tests/test_any_call.py",
        f"--cases={CASES}",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    summary = done.stdout.splitlines()[-1]
    check(f"{CASES:,} random calls equal the reference", summary, not done.returncode and "skip" not in summary)


def sanitizer() -> None:
    sanitize(["tests/test_any_call.py"])


if __name__ == "__main__":
    main("endurance")
