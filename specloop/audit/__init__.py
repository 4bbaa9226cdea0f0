"""Is a verification rule lossless? Run the real engine on a target whose every sequence has a known probability."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specloop.audit.exact import draft_model
    from specloop.audit.run import AuditReport, audit_verifier

__all__ = ["AuditReport", "audit_verifier", "draft_model"]

_HOMES = {"AuditReport": "run", "audit_verifier": "run", "draft_model": "exact"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` does not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
