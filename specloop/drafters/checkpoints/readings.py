"""Ways to read a checkpoint whose keys mean different things to different trainers and engines."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from specloop.errors import SpecloopError, require_choice

# The keys that an override may add. Any other must be in the config already, or a misspelt one would do nothing.
_SETTLING_KEYS = (
    *("norm_output", "norm_logits", "norm_before_residual", "norm_before_fc", "fc_norm", "eagle_config"),
    *("sample_from_anchor", "sliding_window_non_causal", "input_embedding_scale", "mask_token_id", "dflash_config"),
    *("apply_partial_rotary_factor", "rope_theta", "rope_scaling", "target_model_name_or_path"),
)


@dataclass(frozen=True)
class Reading:
    """What to set in `drafter.config_overrides` and `drafter.taps`."""

    overrides: Mapping[str, Any] = field(default_factory=dict)
    taps: tuple[int, ...] | None = None

    def __str__(self) -> str:
        """The reading as command-line overrides."""
        settings = [f"++drafter.config_overrides.{key}={json.dumps(value)}" for key, value in self.overrides.items()]
        if self.taps is not None:
            settings.append(f"drafter.taps=[{','.join(map(str, self.taps))}]")
        return " ".join(settings)


def require_known(overrides: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    for key in overrides:
        require_choice("a key of drafter.config_overrides", key, sorted({*_SETTLING_KEYS, *config}))


def refuse_unstated(key: str, dispute: str, values: str = "true or false") -> NoReturn:
    raise SpecloopError(
        f"it must state {key}: {dispute}. Set it to {values}, in config.json or by +drafter.config_overrides.{key}"
    )
