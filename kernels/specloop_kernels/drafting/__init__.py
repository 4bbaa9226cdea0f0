"""Making draft trees: from a drafter's logits, or from the text itself."""
