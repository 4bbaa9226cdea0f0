"""Tiny random targets in integer blocks."""

import torch

from specloop import Target
from specloop.target.packed import pack_weights
from tests.hybrids import HYBRIDS, tiny_hybrid
from tests.models import tiny_model


def float_model(family="llama", **options):
    make = tiny_hybrid if family in HYBRIDS else tiny_model
    return make(family, dtype=torch.float32, **dict(intermediate_size=96) | options)


@torch.inference_mode(False)
def quantised(family="llama", kind="q4_0", **options):
    model = float_model(family, **options)
    pack_weights(model, widen=True, quantization=kind)
    return Target(model)
