"""Guided decoding: a JSON schema, a regex or a grammar decides which tokens may follow each tree node."""

from specloop.guided.grammar import start_grammar
from specloop.guided.masking import GrammarState, mask_logits

__all__ = ["GrammarState", "mask_logits", "start_grammar"]
