"""The vocabulary that every part shares.

Shapes use one set of letters: B rows (one for each slot of the batch), N tree nodes, V vocabulary.
"""
