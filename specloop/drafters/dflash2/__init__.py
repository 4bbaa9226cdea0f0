"""DFlash 2: DFlash with convolutions along its block, and a selector that reranks tokens by the one before."""
