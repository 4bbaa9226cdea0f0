"""Measuring a drafter against plain decoding."""
