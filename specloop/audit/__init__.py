"""Is a verification rule lossless? Run the real engine on a target whose every sequence has a known probability."""

from typing import TYPE_CHECKING

from specloop.lazy import LazyExports

if TYPE_CHECKING:
    from specloop.audit.exact import draft_model as draft_model
    from specloop.audit.run import AuditReport as AuditReport
    from specloop.audit.run import audit_verifier as audit_verifier

_exports = LazyExports(__name__)
__all__ = _exports.names()
__getattr__ = _exports.load
