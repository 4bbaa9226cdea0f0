"""Remake the checkpoints and logits that tests/checkpoints compares with the `speculators` package.

    python -m venv oracle && oracle/bin/pip install speculators==0.9.0
    python -m experiments.speculators_oracle oracle/bin/python

speculators pins an older transformers, so this file runs twice: here to export our heads, and then in that environment,
which loads them, makes heads of its own, and records its logits for all of them. Neither half imports the other's
package. Weights come from NumPy's legacy generator, whose stream is frozen.
"""

import argparse
import contextlib
import shutil
import subprocess
import tempfile
import zlib
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

FIXTURES = Path(__file__).resolve().parents[1] / "tests" / "checkpoints" / "fixtures"
VOCAB, WIDTH, DEPTHS = 20, 8, 4
TOKENS = [3, 19, 0, 7, 7, 12, 1, 16, 4, 9, 18, 2, 11, 5]
KEPT = [1, 2, 5, 6, 9, 13, 14, 19]

SIZES = dict(vocab_size=VOCAB, hidden_size=WIDTH, intermediate_size=12, max_position_embeddings=64)
SIZES |= dict(num_attention_heads=4, num_key_value_heads=2, head_dim=4)
NO_TOKENS = dict(bos_token_id=None, eos_token_id=None)
LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
SCALED = dict(rope_parameters=dict(rope_theta=50.0, original_max_position_embeddings=16, **LLAMA3))
WINDOWED = dict(sliding_window=6, use_sliding_window=True)
MIXED = dict(num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"], **WINDOWED)

# The layers, the taps and the options, under speculators' names. `kept` reduces the vocabulary.
EAGLE3: dict[str, dict[str, Any]] = {
    "classic": dict(layers=SCALED, taps=[2, 4, 5], kept=KEPT),
    "trainer_defaults": dict(
        layers=dict(layer_types=["sliding_attention"], **WINDOWED),
        taps=[1, 3, 7],
        kept=KEPT,
        options=dict(norm_before_residual=True, norm_before_fc=True, norm_output=True),
    ),
    "two_qwen3_layers": dict(
        layers=dict(model_type="qwen3", num_hidden_layers=2, attention_bias=True),
        taps=[0, 6],
        options=dict(fc_norm=True),
    ),
}
DFLASH: dict[str, dict[str, Any]] = {
    "classic": dict(layers=dict(num_hidden_layers=2, **SCALED), taps=[2, 3, 6]),
    "causal_window": dict(layers=MIXED, taps=[1, 5], kept=KEPT),
    "from_anchor": dict(
        layers=MIXED, taps=[4], kept=KEPT, options=dict(sample_from_anchor=True, sliding_window_non_causal=True)
    ),
}
DSPARK: dict[str, dict[str, Any]] = {
    kind: dict(layers=dict(num_hidden_layers=2), taps=[1, 5], options=dict(sample_from_anchor=True), own=own, **rest)
    for kind, own, rest in [
        ("vanilla", dict(markov_rank=3), dict(kept=KEPT)),
        ("gated", dict(markov_rank=3, markov_head_type="gated", confidence_head_with_markov=False), {}),
        ("rnn", dict(markov_rank=5, markov_head_type="rnn"), {}),
    ]
}
DFLASH2: dict[str, dict[str, Any]] = {
    name: dict(
        layers=dict(num_hidden_layers=2),
        taps=[2, 6],
        own=dict(conv_kernel_size=taps, conv_group_size=group, selector_rank=3, selector_top_k=5),
    )
    for name, taps, group in [("two_taps", 2, 4), ("three_taps", 3, 2)]
}
FAMILIES = {"eagle3": EAGLE3, "dflash": DFLASH, "dspark": DSPARK, "dflash2": DFLASH2}
BLOCK = dict(block_size=4, mask_token_id=17)


def layer_config(family: str, **keys: Any) -> Any:
    return AutoConfig.for_model(**{"model_type": family, "num_hidden_layers": 1, **SIZES, **NO_TOKENS, **keys})


@torch.no_grad()
def randomise(module: nn.Module, seed: str, frozen: bool = False) -> None:
    """Norms too: at 1 they would hide a norm in the wrong place. Every value is exact in bfloat16."""
    for name, weight in module.named_parameters():
        if weight.requires_grad or (frozen and not name.startswith("verifier")):
            noise = np.random.RandomState(zlib.crc32(f"{seed}.{name}".encode())).standard_normal(weight.shape)
            values = 1 + 0.4 * noise if "norm" in name else noise * weight.shape[-1] ** -0.5
            weight.copy_(torch.from_numpy(values).bfloat16())


def export_ours() -> None:
    from specloop import DFlash2Head, DSparkHead, Target
    from specloop.core.vocabulary import DraftVocabulary
    from specloop.drafters.checkpoints.files import write
    from specloop.drafters.dflash.checkpoint import export_dflash
    from specloop.drafters.dflash.head import DFlashHead
    from specloop.drafters.eagle3.checkpoint import export_eagle3
    from specloop.drafters.eagle3.head import Eagle3Head, Eagle3Variant
    from specloop.drafters.provenance import Provenance

    model = AutoModelForCausalLM.from_config(layer_config("llama", num_hidden_layers=8))
    randomise(model, "target")
    model.bfloat16().save_pretrained("target")
    Path("target/generation_config.json").unlink()
    target = Target.from_pretrained("target", device="cpu")

    for drafter, cases in FAMILIES.items():
        for name, case in cases.items():
            options = dict(case.get("options", {}))
            reads = dict(taps=case["taps"], tap_sizes=[WIDTH] * len(case["taps"]))
            if drafter == "eagle3":
                variant = Eagle3Variant(norm_states=options.pop("norm_output", False), **options)
                head: Any = Eagle3Head(layer_config("llama", **case["layers"]), variant=variant, **reads)
            else:
                causal, from_anchor = not options.get("sliding_window_non_causal"), "sample_from_anchor" in options
                reads |= BLOCK | dict(causal_windows=causal, from_anchor=from_anchor)
                kind: Any = {"dflash": DFlashHead, "dspark": DSparkHead, "dflash2": DFlash2Head}[drafter]
                reads |= dict(draft_size=len(case.get("kept", range(VOCAB))), **case.get("own", {}))
                head = kind(layer_config("qwen3", **case["layers"]), **reads)
            vocabulary = DraftVocabulary.of(torch.tensor(case["kept"]), VOCAB) if "kept" in case else None
            randomise(head.set_tables(target, vocabulary=vocabulary), f"ours.{name}")
            for layout in ["specforge", "speculators"] if name == "classic" else ["speculators"]:
                export = export_eagle3 if drafter == "eagle3" else export_dflash
                folder, provenance = Path("ours", f"{drafter}.{name}.{layout}"), Provenance().trained(target)
                config, tensors = export(head, target, layout)
                write(folder, config, tensors, provenance, dtype=torch.bfloat16, overwrite=True)


def export_theirs() -> None:
    import speculators as s  # type: ignore[import-not-found]
    from speculators.proposals.greedy import GreedyTokenProposalConfig  # type: ignore[import-not-found]

    for drafter, cases in FAMILIES.items():
        for name, case in cases.items():
            kept = torch.tensor(case.get("kept", range(VOCAB)))
            keys = dict(draft_vocab_size=len(kept), **case.get("options", {}))
            keys["speculators_config"] = s.SpeculatorsConfig(
                algorithm=drafter,
                proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
                default_proposal_method="greedy",
                verifier=s.VerifierConfig(name_or_path="target", architectures=["LlamaForCausalLM"]),
            )
            # Its trainer describes DFlash layers by a Llama config too, and builds Qwen3 layers from it.
            keys["transformer_layer_config"] = layer_config("llama", **case["layers"])
            if drafter == "eagle3":
                head = s.Eagle3DraftModel(
                    s.Eagle3SpeculatorConfig(eagle_aux_hidden_state_layer_ids=case["taps"], **keys)
                )
            else:
                keys |= BLOCK | case.get("own", {}) | dict(aux_hidden_state_layer_ids=case["taps"])
                head = s.SpeculatorModel.registry[drafter](s.SpeculatorModelConfig.registry[drafter](**keys))
            head.load_vocab_mappings(torch.isin(torch.arange(VOCAB), kept), kept - torch.arange(len(kept)))
            head.load_verifier_weights()
            randomise(head, f"theirs.{name}", frozen=drafter == "eagle3")  # which then has tables of its own
            head.bfloat16().save_pretrained(folder := Path("theirs", f"{drafter}.{name}.speculators"))
            for code in folder.glob("*.py"):
                code.unlink()


def load_in_speculators(folder: Path, scratch: str) -> Any:
    """The SpecForge layouts go through its own converters."""
    from speculators import SpeculatorModel, SpeculatorModelConfig
    from speculators.convert.dflash.converter import DFlashConverter  # type: ignore[import-not-found]
    from speculators.convert.eagle.eagle3_converter import Eagle3Converter  # type: ignore[import-not-found]

    if folder.suffix == ".specforge":
        converter = Eagle3Converter if folder.name.startswith("eagle3") else DFlashConverter
        converter().convert(folder, folder := Path(scratch, folder.name), "target", validate=False)
    config = SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    head = SpeculatorModel.from_pretrained(str(folder), config=config, dtype=torch.float32).eval()
    if folder.suffix == ".specforge":  # it borrows the target's embedding only if its own uninitialised one has a NaN
        head.embed_tokens.weight.data.fill_(torch.nan)
        head.load_verifier_weights()
    return head


@torch.no_grad()
def logits_of(head: Any, states: tuple[Tensor, ...]) -> Tensor:
    """[rows, depths, draft vocabulary]. Row t has the target's states up to t, and token t + 1 as its root."""
    tokens, features = torch.tensor([TOKENS]), torch.cat([states[tap] for tap in head.target_layer_ids], dim=-1)
    documents = torch.zeros_like(tokens)
    if head.config.speculators_model_type == "eagle3":
        seen: list[Tensor] = []
        head.lm_head.register_forward_hook(lambda _module, _inputs, logits: seen.append(logits[0]))
        head(features[:, :-1], tokens[:, 1:], documents[:, 1:], ttt_steps=DEPTHS)
        return torch.stack(seen, dim=1)[: len(TOKENS) - DEPTHS].contiguous()
    anchors = len(TOKENS) - head.block_size - 1  # it takes all that it can: 1 and up
    usable = (torch.arange(len(TOKENS)) > 0)[None]
    inputs = features, tokens, usable, states[-1], documents
    hidden, logits, _, _, places = head._backbone_forward(*inputs, max_anchors=anchors)
    if head.config.speculators_model_type == "dflash2":
        ids, scores = head.candidate_selector.select(logits, hidden, head._predecessor_ids(tokens, places).view(1, -1))
        logits = torch.full_like(logits, -torch.inf).scatter(2, ids, scores)
    elif head.config.speculators_model_type == "dspark":  # its confidence follows the logits, as one more column
        with mock.patch("speculators.models.dspark.core.compute_metrics", return_value=(0, {})) as metrics:
            head(*inputs, max_anchors=anchors)
        logits, _, confidence, *_ = metrics.call_args.args
        logits = torch.cat([logits, confidence.sigmoid()[..., None]], dim=2)
    return logits.view(anchors, head.block_size, -1)[:, 0 if head.config.sample_from_anchor else 1 :].contiguous()


def record_logits() -> None:
    from importlib.metadata import version

    target = AutoModelForCausalLM.from_pretrained("target", dtype=torch.float32)
    states = target(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states
    with tempfile.TemporaryDirectory() as scratch:
        folders = [*Path("ours").iterdir(), *Path("theirs").iterdir()]
        logits = {folder.as_posix(): logits_of(load_in_speculators(folder, scratch), states) for folder in folders}
    versions = ", ".join(f"{name} {version(name)}" for name in ("speculators", "transformers", "torch"))
    save_file({"tokens": torch.tensor(TOKENS), **logits}, "speculators_logits.safetensors", {"made_by": versions})
    print(f"recorded {len(logits)} heads with {versions}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", type=Path, nargs="?", help="an interpreter that has speculators")
    parser.add_argument("--as-speculators", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_speculators:
        export_theirs()
        record_logits()
        return
    if arguments.python is None or not arguments.python.is_file():
        parser.error("give the path of an interpreter that has speculators")
    command = [arguments.python.absolute(), Path(__file__).resolve(), "--as-speculators"]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):  # configs name the target relatively
        export_ours()
        subprocess.run(command, check=True)
        shutil.copytree(scratch, FIXTURES, dirs_exist_ok=True)


if __name__ == "__main__":
    main()
