"""Guided decoding: a JSON schema, a regex or a grammar decides which tokens may follow each tree node."""

from specloop.guided.grammar import CompiledGrammar, compile_grammar, start_grammar
from specloop.guided.masking import GrammarState, mask_logits

__all__ = ["CompiledGrammar", "GrammarState", "compile_grammar", "mask_logits", "start_grammar"]
