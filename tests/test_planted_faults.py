"""The experiment tells its outcomes apart. Its own entries quote the source, so no test reads them."""

import subprocess
import sys
from pathlib import Path

PROGRAM = """
import sys
from pathlib import Path
from experiments.planted_faults import try_fault

for file, sound, faulty in [
    ("tests/part.py", "x * 2", "x * 3"),
    ("tests/part.py", "x * 2", "x + 2"),
    ("tests/part.py", "y * 2", "y * 3"),
    ("tests/moved.py", "x * 2", "x * 3"),
]:
    print(try_fault(Path(sys.argv[1]), file, "test_part.py", sound, faulty)[0], flush=True)
"""


def test_a_fault_is_caught_missed_or_stale(tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/part.py").write_text("def double(x): return x * 2")
    (tmp_path / "tests/test_part.py").write_text("from part import double\ndef test_it(): assert double(2) == 4")
    printed = subprocess.check_output(
        [sys.executable, "-c", PROGRAM, tmp_path], cwd=Path(__file__).parents[1], text=True
    )
    assert printed.splitlines() == ["caught", "MISSED", "STALE: its text occurs 0 times", "STALE: its file is gone"]
