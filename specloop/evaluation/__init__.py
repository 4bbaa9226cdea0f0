"""Measuring a drafter against plain decoding, live or by replay."""

from typing import TYPE_CHECKING

from specloop.lazy import LazyExports

if TYPE_CHECKING:
    from specloop.evaluation.rollout import Rollout as Rollout

_exports = LazyExports(__name__)
__all__ = _exports.names()
__getattr__ = _exports.load
