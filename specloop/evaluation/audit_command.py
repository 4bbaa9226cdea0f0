"""The command that audits an engine's parts, for a run that is unproven."""

import inspect
import shlex
from typing import Any

from specloop.core.shapes import Chain, StaticTree
from specloop.core.user_code import is_kernel
from specloop.engine import Engine
from specloop.verifiers import BlockVerification, Rejection, Traversal

_BUILT_IN: dict[type, str] = {
    Rejection: "verifier=rejection",
    BlockVerification: "verifier=block",
    Traversal: "verifier=traversal",
    StaticTree: "tree=static",
    Chain: "tree=chain",
}


def audit_command(engine: Engine) -> str:
    """It names the user's classes and functions, but not their arguments. The audit has a draft model of its own."""
    words = ["python", "-m", "specloop.audit"]
    parts = {"verifier": engine.verifier, "drafter": engine.drafter, "tree": engine.tree, "policy": engine.policy}
    for role, part in parts.items():
        part = getattr(part, "part", part)  # a split target's is relayed
        if type(part) in _BUILT_IN:
            words.append(_BUILT_IN[type(part)])
        elif source := _source(type(part)):
            words += [f"{role}=user", f"{role}._target_={source}"]
        elif role == "verifier" and (source := _source(getattr(part, "function", None))):
            words += ["verifier=user", f"verifier.fn={source}"]
    return shlex.join(words)


def _source(code: Any) -> str | None:
    """A user's class or function, as file.py:name. Code from a notebook must first be put in a file."""
    if is_kernel(code):
        code = code.fn
    if not hasattr(code, "__name__") or code.__module__.partition(".")[0] in ("specloop", "builtins"):
        return None
    try:
        file = inspect.getfile(code)
    except (OSError, TypeError):
        file = "file.py"
    return f"{file}:{code.__name__}"
