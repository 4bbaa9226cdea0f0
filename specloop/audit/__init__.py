"""Is a verification rule lossless? Run the real engine on a target whose every sequence has a known probability."""

from specloop.audit.models import draft_model
from specloop.audit.report import AuditReport
from specloop.audit.run import audit_verifier

__all__ = ["AuditReport", "audit_verifier", "draft_model"]
