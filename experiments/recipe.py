"""Ablates the training recipe: each row changes one thing, and is trained once for each seed.

    python -m experiments.recipe --data question.jsonl --out runs/recipe

The heads are scored by replay, on Spec-Bench's MT-Bench and math_reasoning rows. It resumes in the same --out.

Induction heads and D-PACE are defaults because they raise the acceptance length here. Eagle 3.1's norms and a start
from the target's first layer lower it, though their published gains are for long runs on large targets. Other taps,
the LK loss and the wider prompts make no clear difference.
"""

import argparse
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, PreTrainedConfig

from experiments.common import MODELS, MODELS_HELP, print_table, say, spec_bench
from experiments.learned import REPLAYED_TREE, SETS, answered, replayed
from specloop import (
    DFlash,
    Eagle3,
    Eagle3Head,
    Engine,
    Target,
    Training,
    TrainingData,
    train_drafter,
)
from specloop.data import Prompt
from specloop.drafters import TrainableDrafter
from specloop.drafters.batch import Statistics
from specloop.drafters.eagle3.head import Eagle3Variant
from specloop.training.bundled import bundled_prompts, is_from_second_file

FIVE_TAPS, DEEPER_TAPS = [2, 8, 15, 20, 27], [15, 24, 29]  # for the 135M's 30 layers
BLOCK_VOCAB_SIZE = 8192  # as Eagle3's


class NormedHead(Eagle3Head):
    """Eagle 3.1's norms: one on each tap, and one on the state that is passed on."""

    family = "eagle3"

    def __init__(self, config: PreTrainedConfig, *, variant: Eagle3Variant, **sizes: Any) -> None:
        super().__init__(config, variant=Eagle3Variant(fc_norm=True, norm_states=True), **sizes)


class Normed(Eagle3):
    def __init__(self) -> None:
        super().__init__(head=NormedHead)

    def prepare(self, statistics: Statistics) -> None:
        """Each channel's fixed scale follows the norm, so it is taken relative to its tap's size."""
        taps = statistics.feature_rms.split(self.head.tap_sizes)
        relative = torch.cat([rms / rms.square().mean().sqrt() for rms in taps])
        super().prepare(statistics._replace(feature_rms=relative))


class FromFirstLayer(Eagle3):
    """Osprey's start, as far as Eagle3 allows: the target's first layer, whose Q, K and V read the token alone."""

    def __init__(self, layer: Any) -> None:
        super().__init__(copy_heads=0)
        self._first_layer = [layer]  # in a list, so that it is no submodule

    @torch.no_grad()
    def prepare(self, statistics: Statistics) -> None:
        super().prepare(statistics)
        own: Any = self.head.layers[0]
        (source,), width = self._first_layer, self.head.config.hidden_size
        for name in ("mlp", "input_layernorm", "post_attention_layernorm", "self_attn.o_proj"):
            own.get_submodule(name).load_state_dict(source.get_submodule(name).state_dict())
        for name in ("q_proj", "k_proj", "v_proj"):
            heads = source.self_attn.get_submodule(name).weight.unflatten(0, (-1, own.self_attn.head_dim))
            weight = own.self_attn.get_submodule(name).weight.zero_()
            repeats = self.head.config.num_attention_heads // len(heads)
            weight[:, :width] = heads.repeat_interleave(repeats, dim=0).flatten(0, 1)


@dataclass(frozen=True)
class Change:
    drafter: Callable[[], TrainableDrafter] = Eagle3
    loss: str = "soft_ce"
    epochs: int = 1  # the texts are divided by it, so every row trains for about as many steps
    wide: bool = True


def changes(target_name: str) -> dict[str, Change]:
    def from_first_layer() -> FromFirstLayer:
        return FromFirstLayer(AutoModel.from_pretrained(target_name, dtype=torch.float32).layers[0])

    return {
        "default": Change(),
        "no_copy_heads": Change(partial(Eagle3, copy_heads=0)),
        "first_layer": Change(from_first_layer),
        "norms": Change(Normed),
        "five_taps": Change(partial(Eagle3, taps=FIVE_TAPS)),
        "deeper_taps": Change(partial(Eagle3, taps=DEEPER_TAPS)),
        "lk_hybrid": Change(loss="lk_hybrid"),
        "two_epochs": Change(epochs=2),
        "no_wide_prompts": Change(wide=False),
        "dflash": Change(partial(DFlash, vocab_size=BLOCK_VOCAB_SIZE, decay=0.7)),
        "d_pace": Change(partial(DFlash, vocab_size=BLOCK_VOCAB_SIZE)),
    }


def training_prompts(change: Change, count: int) -> list[Prompt]:
    prompts = list(bundled_prompts(None, limit=None))
    random.Random(0).shuffle(prompts)
    kept = [prompt for prompt in prompts if change.wide or not is_from_second_file(prompt.source)]
    return kept[: count // change.epochs]


def acceptance_length(target: Target, change: Change, seed: int, folder: Path, options: argparse.Namespace) -> float:
    engine = Engine(target, drafter=change.drafter(), tree=REPLAYED_TREE, prefix_cache=False)
    data = TrainingData(prompts=training_prompts(change, options.texts), held_out=1)
    training = Training(epochs=change.epochs, loss=change.loss, seed=seed, validations=0)
    train_drafter(engine, folder=folder, data=data, training=training, cache_dir=options.cache_dir)
    assert engine.drafter is not None
    prompts = spec_bench(options.data, SETS, limit=options.limit)
    texts = answered(target, prompts, engine.drafter.taps, options)
    emitted = [count for output in replayed(engine, texts) for count in output.emitted_per_step]
    return sum(emitted) / len(emitted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--target", default="135M", help=MODELS_HELP)
    parser.add_argument("--changes", nargs="+", choices=list(changes("")), default=list(changes("")))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--texts", type=int, default=400, help="bundled training prompts")
    parser.add_argument("--limit", type=int, default=16, help="test prompts of each set")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--cache-dir")
    options = parser.parse_args()
    name = MODELS.get(options.target, options.target)
    target, rows = Target.from_pretrained(name), []
    for key in options.changes:
        change = changes(name)[key]
        lengths = [acceptance_length(target, change, s, options.out / f"{key}_{s}", options) for s in options.seeds]
        rows.append([key, *(f"{length:.3f}" for length in lengths)])
        say(" ".join(rows[-1]))
    title = f"τ with {REPLAYED_TREE!r}, after {options.texts} texts"
    print_table(title, target.device, ["", *(f"seed {seed}" for seed in options.seeds)], rows)


if __name__ == "__main__":
    main()
