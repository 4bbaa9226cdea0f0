"""A multimodal model, used for text: it keeps its own class and forward pass, and loses its encoders."""

import re
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from specloop.compat.transformers import ignore_unexpected_keys
from specloop.errors import SpecloopError

# These embed a range of ordinary token ids, so a pass over text calls them.
_USED_FOR_TEXT = {"gemma3n": ("embed_vision", "embed_audio")}


class LeftOut(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, *_args: Any, **_kwargs: Any) -> None:
        raise SpecloopError(f"the model calls its {self.name}, which is not loaded: specloop decodes text only")


def keep_text_only(model: PreTrainedModel) -> None:
    """Remove the modules beside the language model, and those inside it that another modality's config builds."""
    config, text = model.config, model.config.get_text_config(decoder=True)
    configs = [getattr(config, key, None) for key in config.sub_configs if re.search("vis|audio|vq|percei", key)]
    others = tuple(type(each) for each in configs if each is not None and each is not text)
    if text is config and not others:
        return
    needed = [model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()]

    def visit(parent: nn.Module, *, in_decoder: bool) -> None:
        for name, child in parent.named_children():
            if any(module in needed for module in child.modules()):
                visit(child, in_decoder=in_decoder or child is needed[0])
            elif in_decoder and not isinstance(getattr(child, "config", None), others):
                visit(child, in_decoder=True)
            elif any(True for _ in child.parameters()) and name not in _USED_FOR_TEXT.get(config.model_type, ()):
                setattr(parent, name, LeftOut(name))
                ignore_unexpected_keys(model, [rf"(^|\.){name}\."])

    visit(model, in_decoder=model is needed[0])
    present = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    model.all_tied_weights_keys = {key: to for key, to in model.all_tied_weights_keys.items() if key in present}
