"""The plain keys of a job's config, checked before a model is loaded."""

import math
import re
import secrets
from typing import Any

from specloop.cli.config import build, require_exactly, shipped_config
from specloop.data import load_prompts
from specloop.data.prompt import Prompts
from specloop.errors import SpecloopError, require_choice, require_flag, require_int, require_number

_GROUPS = (
    "target",
    "drafter",
    "tree",
    "verifier",
    "policy",
    "sampling",
    "data",
    "engine",
    "train",
    "eval",
    "parallel",
    "cache_dir",
    "logger",
    "profile",
)
_SIZES = ("pipeline", "tensor", "data")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}
_BUNDLED_LIMIT = 18  # three of each category: a few minutes on two cores
_TIMED_TOKENS = 96  # enough to measure acceptance and speed
_SCORED_TOKENS = 2048  # enough to finish a worked solution

# What a job can return, by what it times. The first is the default.
_UNTIMED = ("acceptance_length", "acceptance_rate")
_ONE_SIDE = ("tokens_per_second", "decode_tokens_per_second", "log_likelihood_difference", *_UNTIMED)
_BOTH_SIDES = ("speedup", "decode_speedup", *_ONE_SIDE)


class Settings:
    """`ranks` says whether the command can run on several."""

    def __init__(self, config: dict[str, Any], *, ranks: bool = False) -> None:
        # `method` is the name that experiment=baselines gives each of its jobs.
        require_exactly("", {key: value for key, value in config.items() if key != "method"}, _GROUPS)
        self.sizes = _sizes(config)
        self.split = self.sizes["pipeline"] * self.sizes["tensor"] > 1
        if not ranks:
            require_one_process(config)
        data, options = config["data"], config["eval"]
        require_exactly("data", data, shipped_config("data/default"))
        require_exactly("eval", options, shipped_config("eval/default"))
        require_exactly("train", config["train"], ["enabled", *config["train"]])  # `Training` checks its own keys
        require_flag("eval.unmixed", unmixed := options["unmixed"])
        require_choice("eval.mode", options["mode"], ["live", "replay"])
        require_choice("eval.baseline", options["baseline"], ["timed", "cached"])
        require_int("eval.batch_size", options["batch_size"], 1)
        require_int("eval.trace", options["trace"], 0)
        require_flag("eval.count_repeats", options["count_repeats"])
        self.count_repeats = options["count_repeats"]
        require_flag("eval.report", options["report"])
        if data["max_new_tokens"] == "auto":
            # The config takes the number, so that results and journals hold the limit that applied.
            data["max_new_tokens"] = answer_room(config, bool(options["metrics"]))
        require_int("data.max_new_tokens", data["max_new_tokens"], 1)
        self.config = config
        self.replay, self.cached_baseline = options["mode"] == "replay", options["baseline"] == "cached"
        self.batch_size, self.trace, self.report = options["batch_size"], options["trace"], options["report"]
        self.arrival_rate, self.profile = options["arrival_rate"], config["profile"]
        require_flag("profile", self.profile)
        if self.arrival_rate is not None:
            require_number("eval.arrival_rate", self.arrival_rate, 1e-3, math.inf, "null or at least 0.001 a second")
        if self.replay and (self.profile or self.arrival_rate):
            key = "profile" if self.profile else "eval.arrival_rate"
            raise SpecloopError(f"{key} needs eval.mode=live: a replay times nothing")
        if self.split and (self.replay or self.cached_baseline):
            key, usual = ("eval.mode=replay", "live") if self.replay else ("eval.baseline=cached", "timed")
            raise SpecloopError(
                f"{key} needs a rollout, which a split target cannot keep; set it to {usual}, "
                "or use parallel.data in place of parallel.pipeline and parallel.tensor"
            )
        if self.arrival_rate and self.sizes["data"] > 1:
            raise SpecloopError("eval.arrival_rate measures one engine's queue, so it needs parallel.data=1")
        if unmixed and (self.arrival_rate or self.sizes["data"] > 1):
            raise SpecloopError("eval.unmixed cannot go with eval.arrival_rate or parallel.data, which make the rounds")
        if config["train"].get("online") is True:
            self._check_online()
        self.cache_dir = None if config["cache_dir"] is None else str(config["cache_dir"])
        self.prompts, self.max_new_tokens = _prompts(data), data["max_new_tokens"]
        self.bad_rows, self.unmixed, self.metrics = data["bad_rows"], unmixed, {}
        if options["metrics"]:
            from specloop.evaluation.tasks import load_metrics  # which imports transformers

            self.metrics = load_metrics(options["metrics"], self.prompts)
        self.objective = self._objective(options["objective"])
        if config["sampling"].get("seed", 0) is None:
            if math.prod(self.sizes.values()) > 1:
                raise SpecloopError("several ranks need one sampling.seed, so it cannot be null")
            config["sampling"]["seed"] = secrets.randbits(31)
        config["sampling"]["stop"] = unescaped(config["sampling"].get("stop"))
        self.sampling = build("sampling", config["sampling"])

    def check_training(self, needed: bool) -> None:
        enabled = self.config["train"]["enabled"]
        if self.split and (needed if enabled == "auto" else enabled):
            raise SpecloopError(
                "a drafter cannot be trained against a split target; train it without parallel.pipeline and "
                "parallel.tensor (parallel.data works), then set drafter.checkpoint to that run's drafter/ folder"
            )

    def _check_online(self) -> None:
        if self.replay:
            raise SpecloopError("train.online learns from the target's own passes, so it needs eval.mode=live")
        for key, size in self.sizes.items():
            if size > 1:
                raise SpecloopError(f"train.online trains one drafter in one process, so it needs parallel.{key}=1")

    def _objective(self, name: str) -> str:
        choices: tuple[str, ...]
        cause, choices = "", _BOTH_SIDES
        if self.replay:
            cause, choices = " with eval.mode=replay, which times nothing,", _UNTIMED
        elif self.cached_baseline:
            cause, choices = " with eval.baseline=cached, which does not time the baseline,", _ONE_SIDE
        scores = [form.format(metric) for metric in self.metrics for form in ("{}", "baseline_{}", "{}_difference")]
        require_choice(f"eval.objective{cause}", name, ["auto", *choices, *scores])
        return choices[0] if name == "auto" else name


def require_one_process(config: dict[str, Any]) -> None:
    for key, size in _sizes(config).items():
        if size != 1:
            raise SpecloopError(
                f"parallel.{key}={size} is for specloop.train_eval under torchrun, and this runs in one process; "
                "leave it at 1. In Python, specloop.parallel.Parallel splits a target"
            )


def _sizes(config: dict[str, Any]) -> dict[str, int]:
    options = config.get("parallel", {})
    require_exactly("parallel", options, shipped_config("parallel/default"))
    for key in _SIZES:
        require_int(f"parallel.{key}", options[key], 1)
    require_number("parallel.timeout", options["timeout"], 0.001, math.inf, "a positive number of seconds")
    return {key: options[key] for key in _SIZES}


def answer_room(config: dict[str, Any], scored: bool) -> int:
    """The default of data.max_new_tokens. Half of any bound on a request's length is left to the prompt."""
    if not scored:
        return _TIMED_TOKENS
    bounds = [config["engine"].get(key) for key in ("max_length", "max_kv_tokens")]
    halves = [bound // 2 for bound in bounds if isinstance(bound, int)]
    return max(min([_SCORED_TOKENS, *halves]), _TIMED_TOKENS)


def _prompts(data: dict[str, Any]) -> Prompts:
    path, limit = data["path"], data["limit"]
    if limit == "auto":
        limit = _BUNDLED_LIMIT if path is None else None
    options = {key: value for key, value in data.items() if key not in ("path", "limit", "max_new_tokens")}
    return load_prompts(path and str(path), limit=limit, **options)


def unescaped(stop: Any) -> Any:
    """Hydra's overrides have no way to write a line break."""
    if isinstance(stop, list):
        return list(map(unescaped, stop))
    return re.sub(r"\\([nrt\\])", lambda found: _ESCAPES[found[1]], stop) if isinstance(stop, str) else stop
