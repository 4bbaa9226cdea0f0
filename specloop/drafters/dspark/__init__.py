"""DSpark: DFlash's block, a Markov bias that ties each token to the one before it, and a confidence head."""
