"""The types that every part shares: trees, sequences, sampling settings and verdicts.

Shapes use one set of letters: B rows (one for each slot of the batch), N tree nodes, V vocabulary.
"""
