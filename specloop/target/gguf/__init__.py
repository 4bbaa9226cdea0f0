"""A GGUF file as a transformers model and its tokenizer.

transformers' own GGUF loader is not used. It builds a float model of most families, and it passes over rope scaling,
pre-tokenizers and tensors that it does not know.
"""
