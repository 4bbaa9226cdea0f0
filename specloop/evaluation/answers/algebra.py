"""Whether two formulas are equal, by math-verify in a process of its own.

A short formula such as 9^{9^{9^9}} can keep SymPy inside one C call for ever, where no signal handler or other
thread can stop it. So the kernel ends the process that works on it, and `algebra_worker.py` forks another.
"""

import atexit
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from specloop.errors import SpecloopError

CPU_SECONDS = 2.0  # not wall time, so that a busy machine gives the same scores

_lock = threading.Lock()


@lru_cache(maxsize=1024)
def equal(reference: str, answer: str) -> bool | None:
    """None if the answer cannot be parsed, or if the comparison runs out of time or memory."""
    with _lock:
        worker = _worker(os.getpid())
        assert worker.stdin and worker.stdout
        try:
            print(json.dumps([reference, answer, CPU_SECONDS]), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())
        except BaseException as error:
            # After an interruption too, or the next comparison would get this one's reply.
            _worker.cache_clear()
            _stop(worker)
            if isinstance(error, OSError | ValueError):
                raise SpecloopError("the process that runs math-verify ended; its own error is above") from error
            raise


@cache
def _worker(owner: int) -> subprocess.Popen[str]:
    """One for each `owner` process, since a fork must not share its parent's pipes."""
    # As a script it imports no torch. -P keeps this folder's modules from hiding the standard library's.
    command = [sys.executable, "-P", str(Path(__file__).with_name("algebra_worker.py"))]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True)
    atexit.register(_stop, worker)
    return worker


def _stop(worker: subprocess.Popen[str]) -> None:
    assert worker.stdin and worker.stdout
    with suppress(OSError):
        worker.stdin.close()
    worker.stdout.close()
    worker.kill()
    worker.wait()
