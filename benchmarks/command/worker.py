"""One part's process: python -m benchmarks.command.worker PART RESULTS SEED VERIFIES_ALL"""

import sys
from contextlib import suppress
from pathlib import Path

from benchmarks.parts import function_of
from benchmarks.record import OPTIONS, attempt

GO = b"go\n"
"""What the runner writes once the GPU is this part's."""


def main(part: str, results: str, seed: str, verifies_all: str) -> None:
    with suppress(Exception):  # It is raised again below, when the results are this part's to write.
        function_of(part)
    if sys.stdin.buffer.readline() != GO:
        return
    OPTIONS.part = part
    OPTIONS.results = Path(results)
    OPTIONS.seed = int(seed)
    OPTIONS.verifies_all = verifies_all == "True"
    with attempt("the part"):
        function_of(part)()


if __name__ == "__main__":
    main(*sys.argv[1:])
