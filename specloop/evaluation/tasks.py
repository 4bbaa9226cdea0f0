"""Task metrics: scoring both sides' answers, and pairing them. docs/metrics.md defines each."""

import math
import re
import string
from collections.abc import Callable, Sequence
from fractions import Fraction
from numbers import Real
from operator import truediv
from typing import Any

from specloop.core.user_code import blamed_on, function_name, load_function
from specloop.data import Prompt
from specloop.errors import SpecloopError, require_choice
from specloop.evaluation.intervals import discordance_interval, jackknife_interval, proportion_interval
from specloop.evaluation.rounds import Turn

Metric = Callable[[Prompt, str], float]

_NUMBER = r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+|/0*[1-9]\d*)?|(?<!\w)\.\d+)"
_MARKED = re.compile(rf"####[ *]*({_NUMBER})(?![.)] [A-Z])|\\boxed\{{[^}}]*?({_NUMBER})")
_STATED_CHOICE = re.compile(r"(?i:(?:answer|option|choice)\W*(?:is|:)|choose)\W*(?![AI] [a-z])([A-J])\b")
_LONE_CHOICE = re.compile(r"^\W*([A-J])(?:[.):]|\W*$)|\(([A-J])\)", re.MULTILINE)
# The names that the results, and the columns of `load_results`, already have.
_TAKEN = re.compile(
    r"baseline_|decode_|acceptance_|time_|tokens_per|log_likelihood|identical_|mean_batch|(speedup|run|folder|mode|"
    r"fidelity|faults|id|turn|category|prompt|text|finish_reason|prompt_tokens|new_tokens|steps|emitted|proposed|"
    r"accepted|reference|loop|counts|intervals|target|drafter|tree|verifier|policy|.*_difference)$"
)


def _number(text: str) -> Fraction | None:
    """The last that GSM8K's #### or a \\boxed marks, and otherwise the last of all."""
    text = re.sub(r"\\?\$|\\!|\{,\}", "", text.replace("\u2212", "-"))
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text)
    found = [a or b for a, b in _MARKED.findall(text)] or re.findall(_NUMBER, text)
    return Fraction(found[-1].replace(",", "")[:1000]) if found else None


def _words(text: str) -> list[str] | None:
    """Letter case, spacing and the punctuation at either end do not count."""
    return text.casefold().rstrip(string.punctuation + string.whitespace).lstrip("\"'`* \n\t").split() or None


def _letter(text: str) -> str | None:
    """The last that is called the answer, or else the first that stands alone."""
    stated, lone = _STATED_CHOICE.findall(text), _LONE_CHOICE.search(text)
    return stated[-1] if stated else lone and (lone[1] or lone[2])


_READERS: dict[str, Callable[[str], object]] = {"final_number": _number, "exact_match": _words, "choice": _letter}


def load_metrics(names: Any, prompts: Sequence[Prompt]) -> dict[str, Metric]:
    """By name. A row that a built-in one could not score is refused now, before any decoding."""
    metrics: dict[str, Metric] = {}
    for given in names if isinstance(names, list | tuple) else [names]:
        if isinstance(given, str) and ":" not in given:
            require_choice("eval.metrics", given, [*_READERS, "file.py:name"])
            name, metric = given, _built_in(given, prompts)
        else:
            metric = load_function("eval.metrics", given)
            name = function_name(metric)
        if name in metrics or _TAKEN.match(name):
            raise SpecloopError(f"eval.metrics: the results already have a figure like {name}; rename the function")
        metrics[name] = metric
    return metrics


def _built_in(name: str, prompts: Sequence[Prompt]) -> Metric:
    read = _READERS[name]
    for prompt in prompts:
        if read(prompt.reference or "") is None:
            found = "none" if prompt.reference is None else f"{prompt.reference[-40:]!r}, which it cannot read"
            raise SpecloopError(
                f"{prompt.source or f'prompt {prompt.id}'}: eval.metrics={name} needs the right answer in a field "
                f"such as `answer` or `reference`, and this row has {found}"
            )
    return lambda prompt, text: float(read(text) == read(prompt.reference or ""))


def score_turn(metrics: dict[str, Metric], prompt: Prompt, turn: Turn) -> dict[str, Any]:
    """The fields of outputs.jsonl. A conversation is scored by its last turn, and equal texts are scored once."""
    if turn.number + 1 < len(prompt.turns):
        return {}
    fields: dict[str, Any] = {} if prompt.reference is None else {"reference": prompt.reference}
    if metrics:
        texts = dict.fromkeys([turn.output.text, turn.baseline.text])
        scores = {text: {name: _score(name, each, prompt, text) for name, each in metrics.items()} for text in texts}
        fields |= {"scores": scores[turn.output.text], "baseline_scores": scores[turn.baseline.text]}
    return fields


def _score(name: str, metric: Metric, prompt: Prompt, text: str) -> float:
    with blamed_on(f"metric {name}, on prompt {prompt.id},"):
        value = metric(prompt, text)
    if not isinstance(number := getattr(value, "item", lambda: value)(), Real) or not math.isfinite(number):
        raise SpecloopError(f"metric {name} must return a finite number, and gave {value!r:.40} for prompt {prompt.id}")
    return float(number)


def task_figures(turns: Sequence[Turn]) -> tuple[dict[str, float], dict[str, list[float] | None]]:
    """Each metric's mean on both sides and their paired difference, and the intervals of those."""
    scored, figures, intervals = [turn.findings for turn in turns if "scores" in turn.findings], {}, {}
    for name in scored[0]["scores"] if scored else ():
        ours, plain = ([row[side][name] for row in scored] for side in ("scores", "baseline_scores"))
        differences = [a - b for a, b in zip(ours, plain, strict=True)]
        binary = {*ours, *plain} <= {0, 1}
        for key, values in ((name, ours), (f"baseline_{name}", plain), (f"{name}_difference", differences)):
            figures[key] = sum(values) / len(values)
            if not binary:
                intervals[key] = jackknife_interval([(value, 1) for value in values], truediv, lowest=-math.inf)
            elif values is not differences:
                intervals[key] = proportion_interval(values.count(1), len(values))
            elif all(turn.fidelity == "identical" and not turn.divergence for turn in turns):
                intervals[key] = [0.0, 0.0]  # the same text on any prompt
            else:
                intervals[key] = discordance_interval(values.count(1), values.count(-1), len(values))
    return figures, intervals
