"""Every benchmark in turn, each in a process of its own: python -m benchmarks"""

import subprocess
import sys

NAMES = (
    "split_k",
    "epilogues",
    "axis_reduce",
    "cast_transpose",
    "collective",
    "attention",
    "rows",
    "decode",
    "calls",
    "profiler",
    "endurance",
)

if __name__ == "__main__":
    failed = [name for name in NAMES if subprocess.call([sys.executable, "-m", f"benchmarks.{name}"])]
    sys.exit(f"Targets were missed in: {', '.join(failed)}" if failed else 0)
