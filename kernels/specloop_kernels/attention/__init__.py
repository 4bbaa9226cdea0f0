"""Attention over the KV pool, and the pool's compaction."""
