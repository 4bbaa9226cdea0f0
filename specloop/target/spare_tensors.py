"""Which of a checkpoint's tensors a text model may leave unread. Any other would have changed its logits."""

import re
from collections.abc import Iterable

from transformers import PreTrainedConfig

from specloop.target.quantization import stored_quantization

_SPARE = re.compile(
    "|".join(
        [
            # Other modalities: their encoders, and what joins those to the text model.
            r"(^|[._])(vision|visual|vit|image|video|audio|speech|vqmodel|perceiver|connector)[._]",
            r"(^|\.)(multi_modal_projector|mm_projector|mlp1)\.",
            # Heads beside the `lm_head`.
            r"(^|[._])(mtp|nextn|medusa)[._]",
            r"(^|\.)(v_head|value_head)\.",
            # Masks and position tables that older releases of transformers saved, and training state.
            r"(^|\.)(attn|attention)\.(bias|masked_bias|causal_mask)$",
            r"(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|_extra_state)$",
            # Scales for a quantised KV cache, which specloop does not keep.
            r"\.(q|k|v|kv|prob)_scale$",
        ]
    )
)
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def require_spare(unread: Iterable[str], config: PreTrainedConfig) -> None:
    needed = sorted(name for name in unread if not _SPARE.search(name) and not _is_mtp_layer(name, config))
    if not needed:
        return
    remedy = "its config.json does not describe these weights; correct it, or remove the tensors if they are spare"
    if any("scale" in name for name in needed) and not stored_quantization(config):
        remedy = "it is quantised, but its config.json has no quantization_config that transformers could apply"
    raise ValueError(f"{len(needed)} of its tensors would be left unused, among them {needed[0]}: {remedy}")


def _is_mtp_layer(name: str, config: PreTrainedConfig) -> bool:
    """DeepSeek's layout numbers the MTP modules after the model's own layers."""
    text, layer = config.get_text_config(decoder=True), _LAYER.search(name)
    count = max(getattr(text, key, None) or 0 for key in _MTP_COUNTS)
    return layer is not None and 0 <= int(layer[1]) - text.num_hidden_layers < count
