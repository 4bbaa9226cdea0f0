"""A random model over bytes, with two EOS ids and a head padded past its tokenizer, and an oracle for its masks."""

from functools import cache

import regex
import torch

from specloop import Target
from specloop.target.tiny import tiny_tokenizer
from tests.models import tiny_model

EOS_IDS = [256, 257]
HEAD = 267
TOKENIZER = tiny_tokenizer()
SYMBOLS = [TOKENIZER.decode([token]) for token in range(256)]


@cache
def byte_target():
    return Target(tiny_model(vocab_size=HEAD, eos_token_id=EOS_IDS), tokenizer=TOKENIZER)


def ids(text):
    return TOKENIZER.encode(text)


@cache
def allowed_after(pattern, text):
    """[HEAD] bool, by trying every byte with Python's regex package."""
    allowed = torch.zeros(HEAD, dtype=torch.bool)
    allowed[:256] = torch.tensor([bool(regex.fullmatch(pattern, text + each, partial=True)) for each in SYMBOLS])
    allowed[EOS_IDS] = bool(regex.fullmatch(pattern, text))
    return allowed


def allowed_ids(logits):
    return logits.isfinite().nonzero()[:, 0].tolist()
