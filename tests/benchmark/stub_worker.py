"""A worker whose sections misbehave, each in its own way. It imports no torch, so it starts at once."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from experiments.gpu.findings import Unavailable, record_sections
from experiments.gpu.supervisor import obey_supervisor

# It ignores the polite signal, and holds the named pipe open for as long as it lives.
CHILD = """
import signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
pipe = open(sys.argv[1], "w")
print(flush=True)
signal.pause()
"""


def works():
    yield {"process": os.getpid()}


def lacks():
    raise Unavailable("no such tool")


def raises():
    yield from works()
    raise RuntimeError("an illegal memory access\nand advice")


def crashes():
    yield from works()
    os.kill(os.getpid(), signal.SIGKILL)


def hangs():
    child = subprocess.Popen([sys.executable, "-c", CHILD, os.environ["PIPE"]], stdout=subprocess.PIPE)
    child.stdout.readline()
    yield from works()
    child.wait()


if __name__ == "__main__":
    obey_supervisor()
    scratch, *names = sys.argv[1:]
    record_sections({name: globals()[name.partition("-")[0]] for name in names}, Path(scratch), "a stub")
