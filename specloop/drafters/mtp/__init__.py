"""Multi-token prediction: modules that go on from the target's last hidden state."""

from specloop.drafters.mtp.drafter import MTP
from specloop.drafters.mtp.head import MTPHead

__all__ = ["MTP", "MTPHead"]
