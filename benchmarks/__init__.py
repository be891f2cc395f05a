"""Speed and memory targets, and the figures of docs/performance.md. Run on a GPU: python -m benchmarks"""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Some parts time the examples, which import one another by their bare names.
sys.path.append(str(ROOT / "examples"))
