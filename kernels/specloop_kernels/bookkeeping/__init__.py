"""A step's work around the forward pass: checking a draft, committing tokens and packing the result."""
