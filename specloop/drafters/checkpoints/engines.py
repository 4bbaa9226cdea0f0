"""Which serving engines run an export as it was trained, and the commands that serve it there.

The limits were read in the sources of vLLM 0.36.0, SGLang 1.0.1 and the llama.cpp of llama-cpp-python 0.3.38.
"""

import json
import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from specloop.drafters.checkpoints.files import Config
from specloop.drafters.head import Head
from specloop.drafters.rotary import INTERLEAVING_KEYS
from specloop.errors import SpecloopError, require_choice
from specloop.target import Target

VLLM, SGLANG, LLAMA_CPP = "vllm", "sglang", "llama.cpp"
ENGINES = (VLLM, SGLANG, LLAMA_CPP)
CHAIN_DEPTH = 3  # for a head that drafts to any depth
ASSISTANT = "gemma4_assistant"

_ASSISTANT_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
_TITLES = {VLLM: "vLLM", SGLANG: "SGLang", LLAMA_CPP: "llama.cpp"}
_SGLANG_ALGORITHMS = {"eagle3": "EAGLE3", "mtp": "EAGLE", "dflash": "DFLASH", "dflash2": "DFLASH", "dspark": "DSPARK"}
_SGLANG_ALGORITHMS[ASSISTANT] = "NEXTN"


class Limit(NamedTuple):
    """A trait of a head that `engines` refuse or ignore, and the setting that avoids it, if there is one."""

    engines: Collection[str]
    trait: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.trait} ({self.remedy})" if self.remedy else self.trait


CHANGED_NETWORK = Limit(ENGINES, "its changed network", "leave drafter.head unset")


@dataclass(frozen=True)
class Serving:
    """`depth` is the number of draft tokens to ask for. Engines size a block by it, so a block drafter's is fixed."""

    family: str
    depth: int
    limits: Sequence[Limit]

    def refusal(self, engine: str) -> str | None:
        """Why the engine would not run the head as it was trained; None if it would."""
        reasons = [str(limit) for limit in self.limits if engine in limit.engines]
        if not reasons:
            return None
        return f"{_TITLES[engine]} would not run this head as it was trained, because of {'; '.join(reasons)}"

    def require(self, engine: str) -> None:
        if refusal := self.refusal(engine):
            raise SpecloopError(refusal)

    def advice(self, folder: Path, target: Target, engine: str | None) -> str:
        """For that engine, or for all: the commands that serve the export, or why there are none."""
        engines = ENGINES if engine is None else (engine,)
        common = [str(limit) for limit in self.limits if set(limit.engines) == set(ENGINES)]
        if common:
            return f"Saved {folder}. No serving engine runs it, because of {'; '.join(common)}."
        lines = [f"Saved {folder}."]
        for each in engines:
            if refusal := self.refusal(each):
                lines.append(f"{refusal}.")
                continue
            lines.append(f"To serve it in {_TITLES[each]}:")
            lines += [f"  {command}" for command in self.commands(each, folder, target)]
        return "\n".join(lines)

    def commands(self, engine: str, folder: Path, target: Target) -> list[str]:
        if engine == VLLM:
            return [shlex.join(self._vllm(folder, target))]
        if engine == SGLANG:
            return [shlex.join(self._sglang(folder, target))]
        return self._llama_cpp(folder, target)

    def llama_cpp_options(self) -> list[str]:
        method = "mtp" if self.family == ASSISTANT else self.family
        return ["--spec-type", f"draft-{method}", "--spec-draft-n-max", str(self.depth), "--spec-draft-p-min", "0"]

    @property
    def _is_in_target(self) -> bool:
        """Whether the folder is a copy of the target that holds the head."""
        return self.family == "mtp"

    def _vllm(self, folder: Path, target: Target) -> list[str]:
        method = {"dflash2": "dflash", ASSISTANT: "mtp"}.get(self.family, self.family)
        options = {"method": method, "num_speculative_tokens": self.depth}
        if self._is_in_target:
            return ["vllm", "serve", str(folder), "--speculative-config", json.dumps(options)]
        return ["vllm", "serve", target.name, "--speculative-config", json.dumps(options | {"model": str(folder)})]

    def _sglang(self, folder: Path, target: Target) -> list[str]:
        command = ["python", "-m", "sglang.launch_server", "--model-path"]
        if self._is_in_target:
            command += [str(folder)]
        else:
            command += [target.name, "--speculative-draft-model-path", str(folder)]
        command += ["--speculative-algorithm", _SGLANG_ALGORITHMS[self.family]]
        if self.family in ("eagle3", "mtp", ASSISTANT):
            command += ["--speculative-num-steps", str(self.depth), "--speculative-eagle-topk", "1"]
        return [*command, "--speculative-num-draft-tokens", str(self.depth + 1)]

    def _llama_cpp(self, folder: Path, target: Target) -> list[str]:
        convert, options = "python convert_hf_to_gguf.py", shlex.join(self.llama_cpp_options())
        saved, converted = shlex.quote(str(folder)), shlex.quote(f"{folder}.gguf")
        if self._is_in_target:
            return [f"{convert} {saved} --outfile {converted}", f"llama-server -m {converted} {options}"]
        commands = []
        if target.name.endswith(".gguf"):  # the converter still wants the config and tokenizer of the original
            source, model = "ORIGINAL_TARGET_FOLDER", shlex.quote(target.name)
        else:
            source, model = _shell_folder(target.name), "target.gguf"
            commands.append(f"{convert} {source} --outfile {model}")
        if self.family == ASSISTANT:  # its converter reads the tokenizer from the head's own folder
            commands += [f"cp {source}/tokenizer* {saved}", f"{convert} {saved} --outfile {converted}"]
        else:
            commands.append(f"{convert} {saved} --target-model-dir {source} --outfile {converted}")
        return [*commands, f"llama-server -m {model} -md {converted} {options}"]


def _shell_folder(name: str) -> str:
    """A model's folder, as a word of a shell command."""
    return shlex.quote(name) if Path(name).is_dir() else f'"$(hf download --quiet {shlex.quote(name)})"'


def require_engine(key: str, engine: str | None) -> None:
    if engine is not None:
        require_choice(key, engine, ENGINES)


def assistant_limits(head: Head, config: Config) -> Iterator[Limit]:
    """The limits of a cacheless head whose export has this config. Engines run only Gemma 4's own assistants."""
    if config.get("model_type") not in _ASSISTANT_TYPES:
        yield Limit(ENGINES, "its design, which engines have only as the assistant of a Gemma 4 target")
        return
    if head.is_changed():
        yield CHANGED_NETWORK
    if head.vocabulary is not None:
        yield Limit(ENGINES, "a reduced vocabulary", "leave drafter.vocab_size unset")
    if config["text_config"].get("attention_bias"):
        yield Limit([LLAMA_CPP], "biases")
    if head.config.hidden_size == config["backbone_hidden_size"]:
        yield Limit([LLAMA_CPP], "a width equal to the target's")
    if config.get("use_ordered_embeddings"):
        yield Limit([LLAMA_CPP], "clusters of tokens")


def shared_limits(head: Head, target: Target) -> Iterator[Limit]:
    """The limits of every head that reads the target's inner layers."""
    config, last = head.config, target.layer_count - 1
    taps = list(head.taps)
    if head.is_changed():
        yield CHANGED_NETWORK
    remedy = f"set drafter.taps to ascending layers from 1 to {last}"
    # Engines capture distinct states in the order of the layers, and none after the final norm.
    if taps != sorted(set(taps)) or taps[-1] > last:
        yield Limit(ENGINES, f"the taps {taps}", remedy)
    elif taps[0] == 0:  # it numbers the outputs of layers
        yield Limit([SGLANG], "the tap 0", remedy)
    widths = {target.feature_size(tap) for tap in taps}
    if len(widths) > 1:
        yield Limit(ENGINES, "taps of different widths")
    elif widths != {config.hidden_size}:
        yield Limit([SGLANG, LLAMA_CPP], "another width than the target's")
    if "embed_tokens" not in head.borrowed:
        yield Limit([SGLANG], "an embedding of its own")
    if config.hidden_act != "silu":
        yield Limit(ENGINES, f"the activation {config.hidden_act}")
    if config.attention_bias or getattr(config, "mlp_bias", False):
        yield Limit([LLAMA_CPP], "biases")
    is_partial = (config.rope_parameters.get("partial_rotary_factor") or 1) != 1
    if is_partial or any(getattr(config, key, None) is False for key in INTERLEAVING_KEYS):
        yield Limit(ENGINES, "partial or interleaved RoPE, which specloop has checked in no engine")
    if config.rope_parameters["rope_type"] in ("dynamic", "llama3") and config.model_type != "llama":
        yield Limit([LLAMA_CPP], f"{config.rope_parameters['rope_type']} RoPE in Qwen3 layers")
