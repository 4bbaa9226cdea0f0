"""From logits to tokens: penalties, truncation, noise and the choice."""
