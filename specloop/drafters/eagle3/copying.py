"""Attention heads that copy from the text from the first step of training.

An induction head finds earlier occurrences of the newest token, and predicts the token that followed. One Eagle3 layer
can hold that circuit, since row s joins token s with the target's state at token s - 1. But a short training does not
find it. So it is built from least-squares fits, and training goes on from there:

    fc      decodes, into the first channels of the state, the token at which the target's state was taken
    Q, K    match a row's own token with that earlier token, in the channels that RoPE turns slowest
    V, O    pass the matched row's token on to its row of `lm_head`
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, rms_norm
from transformers import PreTrainedConfig

from specloop.drafters.eagle3.head import Eagle3Head

LEAST_WIDTH = 256  # a narrower state has no channels to spare
ROPE_THETA = 1e6  # the slower half of a head's channels then turns by less than a radian in 1,000 tokens
COPIED_CHANNELS = 256  # of a token's embedding, by default
_MATCHED_CHANNELS = 96
_MATCH_SCORE = 10.0  # the attention score of an equal token; another token's is about 0
_STATE_GAIN, _VALUE_GAIN, _OUTPUT_GAIN = 0.7, 0.5, 0.5
_RANDOM_SHARE = 0.1  # what is kept of the random start, so that training can refine the match
_STATE_RIDGE, _TABLE_RIDGE = 0.1, 1e-4
_LEAST_STRENGTH = 0.1  # K is divided by it, and a sample of very few distinct tokens gives about 0


def most_copy_heads(config: PreTrainedConfig) -> int:
    """How many KV heads can be induction heads. The other heads pass on the position's own token."""
    if config.hidden_size < LEAST_WIDTH or config.head_dim > 2 * _MATCHED_CHANNELS:
        return 0
    return min(config.num_key_value_heads - 1, (config.hidden_size - 1) // config.head_dim)


def replaced_matrix(head: Eagle3Head) -> str | None:
    """The name of a matrix that the circuit is written into, if a subclass has given it another type or shape."""
    config = head.config
    width = config.hidden_size
    query_size, key_size = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    shapes = {
        "fc": (width, sum(head.tap_sizes)),
        "layers.0.self_attn.q_proj": (query_size, 2 * width),
        "layers.0.self_attn.k_proj": (key_size, 2 * width),
        "layers.0.self_attn.v_proj": (key_size, 2 * width),
        "layers.0.self_attn.o_proj": (width, query_size),
    }
    modules = dict(head.named_modules())
    for name, shape in shapes.items():
        module = modules.get(name)
        if not isinstance(module, nn.Linear) or module.weight.shape != shape:
            return name
    return None


@torch.no_grad()
def start_copying(head: Eagle3Head, copy_heads: int, tokens: Tensor, features: Tensor) -> None:
    """Turn the last `copy_heads` KV heads into induction heads. `features` [n, taps * H] were taken at `tokens` [n]."""
    dtype = head.fc.weight.dtype
    embedded = _normed(head.embed_tokens(tokens).to(dtype))
    draftable = _normed(head.embed_tokens(head.target_ids()).to(dtype))
    whitening = _whitening(embedded, draftable)
    matched = whitening[:, :_MATCHED_CHANNELS]
    strength = _decode_tokens(head, features.to(dtype), embedded @ matched)
    copied = whitening[:, : copy_heads * head.config.head_dim]
    outputs = _output_directions(head, draftable @ copied)

    first = head.config.num_key_value_heads - copy_heads
    pairs = zip(copied.chunk(copy_heads, dim=1), outputs.chunk(copy_heads, dim=1), strict=True)
    for index, (values, directions) in enumerate(pairs, start=first):
        _match(head, index, matched, strength)
        _copy(head, index, values, directions)


def _normed(values: Tensor) -> Tensor:
    return rms_norm(values, values.shape[-1:], eps=1e-12)


def _second_moments(rows: Tensor) -> Tensor:
    return rows.T @ rows / len(rows)


def _ridge(inputs: Tensor, outputs: Tensor, share: float) -> Tensor:
    """The matrix that maps `inputs` [n, I] nearest to `outputs` [n, O]."""
    moments = _second_moments(inputs)
    moments.diagonal().add_(share * moments.diagonal().mean())
    return torch.linalg.solve(moments, inputs.T @ outputs / len(inputs))


def _whitening(frequent: Tensor, draftable: Tensor) -> Tensor:
    """[H, H - 1]: the embeddings' principal axes at unit variance, without the first, which all tokens share."""
    variances, axes = torch.linalg.eigh((_second_moments(frequent) + _second_moments(draftable)) / 2)
    return (axes * variances.clamp(min=_TABLE_RIDGE).rsqrt()).flip(1)[:, 1:]


def _decode_tokens(head: Eagle3Head, features: Tensor, codes: Tensor) -> Tensor:
    """Fit `fc`'s first rows to the tokens' `codes`. Returns how strongly the normed state then holds a code."""
    inputs = head.fc_input(features)
    head.fc.weight[: codes.shape[1]] = _STATE_GAIN * _ridge(inputs, codes, _STATE_RIDGE).T
    states = _normed(head.fc(inputs))
    return (states[:, : codes.shape[1]] * codes).mean().clamp(min=_LEAST_STRENGTH)


def _output_directions(head: Eagle3Head, codes: Tensor) -> Tensor:
    """[H, C]: for each channel of the draft tokens' `codes`, the state whose logits follow that channel."""
    readout = head.lm_head.weight.to(codes.dtype) * head.norm.weight
    return normalize(_ridge(readout, codes, _TABLE_RIDGE), dim=0)


def _match(head: Eagle3Head, index: int, matched: Tensor, strength: Tensor) -> None:
    attention: Any = head.layers[0].self_attn
    size, width = attention.head_dim, head.config.hidden_size
    queries = attention.q_proj.weight.unflatten(0, (-1, attention.num_key_value_groups, size))[index]
    keys = attention.k_proj.weight.unflatten(0, (-1, size))[index]
    slow = torch.cat([torch.arange(size // 4, size // 2), torch.arange(size // 2 + size // 4, size)])
    # Each head matches on a subspace of its own, so their false matches differ.
    subspace = torch.linalg.qr(torch.randn(_MATCHED_CHANNELS, len(slow))).Q.to(matched)
    gain = math.sqrt(_MATCH_SCORE * math.sqrt(size) / len(slow))
    slow = slow.to(matched.device)
    queries *= _RANDOM_SHARE
    keys *= _RANDOM_SHARE
    queries[:, slow, :width] = gain * (matched @ subspace).T
    keys[slow, width : width + _MATCHED_CHANNELS] = gain / strength * subspace.T


def _copy(head: Eagle3Head, index: int, channels: Tensor, directions: Tensor) -> None:
    attention: Any = head.layers[0].self_attn
    size, groups = attention.head_dim, attention.num_key_value_groups
    values = attention.v_proj.weight.unflatten(0, (-1, size))[index]
    values *= _RANDOM_SHARE
    values[:, : head.config.hidden_size] = _VALUE_GAIN * channels.T
    outputs = attention.o_proj.weight.unflatten(1, (-1, groups, size))[:, index]
    outputs.copy_(_OUTPUT_GAIN / groups * directions[:, None])
