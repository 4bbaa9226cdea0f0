"""The process behind `algebra.equal`: a JSON line [reference, answer, CPU seconds] in, and true, false or null out."""

import json
import logging
import os
import resource
import signal
import sys
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

_MOST_BYTES = 2**31
_OUT_OF_BOUNDS = (signal.SIGPROF, signal.SIGSEGV, signal.SIGABRT)  # of time, of the stack, of memory


def parsed(latex: str) -> Any:
    from math_verify import LatexExtractionConfig, parse

    # Its list of units would read 2ab and 2t as 2.
    reader = LatexExtractionConfig(
        normalization_config=replace(LatexExtractionConfig().normalization_config, units=False)
    )
    # LaTeX alone goes through a grammar. math-verify's reader of plain expressions would call Python's eval.
    found = parse(rf"\boxed{{{latex}}}", [reader], "no_fallback", "first_match", parsing_timeout=None)
    return found[0] if found else None


def compare(reference: str, answer: str) -> bool | None:
    from math_verify import verify

    expected, given = parsed(reference), parsed(answer)
    if expected is None and "".join(reference.split()) == "".join(answer.split()):
        return True
    if expected is None or given is None:
        return None
    return verify(expected, given, timeout_seconds=None) and not differ_in_ratio(expected, given)


def differ_in_ratio(expected: Any, given: Any) -> bool:
    """math-verify's tolerance is absolute, so it takes all tiny numbers for equal."""
    from sympy import Expr, UnevaluatedExpr

    for value in (expected, given):
        is_number = isinstance(value, Expr) and value.is_number and value.is_finite
        if not is_number or value.has(UnevaluatedExpr):  # a percentage, which may equal a hundred times its value
            return False
    a, b = expected.evalf(30), given.evalf(30)
    return bool(a != 0 and b != 0 and abs(a / b - 1) > 1e-4)


def serve() -> None:
    with suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process
    for line in sys.stdin:
        reference, answer, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            result = compare(reference, answer)
        except Exception:
            result = None
        signal.setitimer(signal.ITIMER_PROF, 0)
        with suppress(BrokenPipeError):
            os.write(sys.stdout.fileno(), json.dumps(result).encode() + b"\n")


def main() -> None:
    logging.disable()
    warnings.simplefilter("ignore")
    compare(r"\frac{\sqrt{2}}{2} + x", r"\sin(x)")  # imports what SymPy loads late, before any clock runs
    while True:
        if os.fork() == 0:
            serve()
            os._exit(0)
        _, status = os.wait()
        if not os.WIFSIGNALED(status) or os.WTERMSIG(status) not in _OUT_OF_BOUNDS:
            return
        print("null", flush=True)


if __name__ == "__main__":
    main()
