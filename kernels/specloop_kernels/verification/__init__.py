"""The rules that accept draft tokens: matching, rejection sampling and the lossy rules."""
