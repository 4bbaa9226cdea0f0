"""The GPU benchmark: python -m experiments.gpu"""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

# The checkout need not be installed.
sys.path.insert(1, str(ROOT / "kernels"))
