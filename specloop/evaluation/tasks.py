"""Task metrics: scoring both sides' answers, and pairing them. docs/metrics.md defines each."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from operator import eq, truediv
from typing import Any

from specloop.core.user_code import blamed_on, function_name, load_function
from specloop.data import Prompt
from specloop.engine import Output
from specloop.errors import SpecloopError, require_choice
from specloop.evaluation.answers.final import read_final, same_value
from specloop.evaluation.answers.letters import read_letter
from specloop.evaluation.answers.text import read_words
from specloop.evaluation.intervals import discordance_interval, jackknife_interval, proportion_interval
from specloop.evaluation.results import Answers
from specloop.evaluation.rounds import Turn
from specloop.findings import Finding

# The names that the results, and the columns of `load_results`, already have.
_TAKEN = re.compile(
    r"baseline_|decode_|acceptance_|time_|tokens_per|log_likelihood|identical_|mean_batch|(speedup|run|folder|mode|"
    r"cached_fraction|cached_tokens|vocabulary_coverage|"
    r"experts_read|experts_per_layer|"
    r"fidelity|faults|id|turn|category|prompt|text|finish_reason|prompt_tokens|new_tokens|steps|emitted|proposed|"
    r"accepted|reference|unreadable|loop|counts|intervals|target|drafter|tree|verifier|policy|.*_difference)$"
)


@dataclass(frozen=True)
class BuiltIn:
    """A metric that reads an answer out of a text, and compares it with each of the row's accepted answers."""

    read: Callable[[str], str | None]
    same: Callable[[str, str], bool | None] = eq
    read_cut: Callable[[str], str | None] | None = None  # for a text that reached its length limit

    def judge(self, prompt: Prompt, text: str, *, cut: bool = False) -> bool | None:
        """Whether the answer is right, or None if it could not be read."""
        answer = self.read_cut(text) if cut and self.read_cut else self.read(text)
        if answer is None:
            return None
        verdicts = {self.same(reference, answer) for reference in self.references(prompt)}
        return None if verdicts == {None} else True in verdicts

    def references(self, prompt: Prompt) -> list[str]:
        """The row's accepted answers that can be read."""
        return list(filter(None, map(self.read, [prompt.reference or "", *prompt.other_references])))


Metric = BuiltIn | Callable[[Prompt, str], float]

BUILT_IN = {
    "final_number": BuiltIn(read_final, same_value, read_cut=partial(read_final, cut=True)),
    "exact_match": BuiltIn(read_words),
    "choice": BuiltIn(read_letter),
}


def load_metrics(names: Any, prompts: Sequence[Prompt]) -> dict[str, Metric]:
    """By name. A row that a built-in one could not score is refused now, before any decoding."""
    metrics: dict[str, Metric] = {}
    for given in names if isinstance(names, list | tuple) else [names]:
        if isinstance(given, str) and ":" not in given:
            require_choice("eval.metrics", given, [*BUILT_IN, "file.py:name"])
            name, metric = given, _built_in(given, prompts)
        else:
            metric = load_function("eval.metrics", given)
            name = function_name(metric)
        if name in metrics or _TAKEN.match(name):
            raise SpecloopError(f"eval.metrics: the results already have a figure like {name}; rename the function")
        metrics[name] = metric
    return metrics


def _built_in(name: str, prompts: Sequence[Prompt]) -> Metric:
    metric = BUILT_IN[name]
    for prompt in prompts:
        if not metric.references(prompt):
            found = "none" if prompt.reference is None else f"{prompt.reference[-40:]!r}, which it cannot read"
            raise SpecloopError(
                f"{prompt.source or f'prompt {prompt.id}'}: eval.metrics={name} needs the right answer in a field "
                f"such as `answer` or `reference`, and this row has {found}"
            )
    return metric


def score_turn(metrics: Mapping[str, Metric], prompt: Prompt, turn: Turn) -> dict[str, Any]:
    """The fields of outputs.jsonl. A conversation is scored by its last turn, and equal texts are scored once."""
    if turn.number + 1 < len(prompt.turns):
        return {}
    fields: dict[str, Any] = {} if prompt.reference is None else {"reference": prompt.reference}
    if metrics:
        ours = score_output(metrics, prompt, turn.output)
        same = (turn.output.text, _is_cut(turn.output)) == (turn.baseline.text, _is_cut(turn.baseline))
        plain = ours if same else score_output(metrics, prompt, turn.baseline)
        for prefix, scores in (("", ours), ("baseline_", plain)):
            fields[f"{prefix}scores"] = {name: score or 0.0 for name, score in scores.items()}
            fields[f"{prefix}unreadable"] = [name for name, score in scores.items() if score is None]
    return fields


def score_output(metrics: Mapping[str, Metric], prompt: Prompt, output: Output) -> dict[str, float | None]:
    """By metric. None where a built-in one could not read the answer, which counts as 0."""
    scores: dict[str, float | None] = {}
    for name, metric in metrics.items():
        if isinstance(metric, BuiltIn):
            right = metric.judge(prompt, output.text, cut=_is_cut(output))
            scores[name] = None if right is None else float(right)
        else:
            scores[name] = _score(name, metric, prompt, output.text)
    return scores


def _is_cut(output: Output) -> bool:
    return output.finish_reason == "length"


def _score(name: str, metric: Callable[[Prompt, str], float], prompt: Prompt, text: str) -> float:
    with blamed_on(f"metric {name}, on prompt {prompt.id},"):
        value = metric(prompt, text)
    if not isinstance(number := getattr(value, "item", lambda: value)(), Real) or not math.isfinite(number):
        raise SpecloopError(f"metric {name} must return a finite number, and gave {value!r:.40} for prompt {prompt.id}")
    return float(number)


def task_figures(turns: Sequence[Turn]) -> tuple[dict[str, float], dict[str, list[float] | None]]:
    """Each metric's mean on both sides and their paired difference, and the intervals of those.

    The answers to one prompt are one unit, so listing a prompt again narrows no interval.
    """
    prompts = [tuple(turn.output.prompt_ids) for turn in turns if "scores" in turn.findings]
    units = len(set(prompts))
    scored, figures, intervals = [turn.findings for turn in turns if "scores" in turn.findings], {}, {}
    for name in scored[0]["scores"] if scored else ():
        ours, plain = ([row[side][name] for row in scored] for side in ("scores", "baseline_scores"))
        differences = [a - b for a, b in zip(ours, plain, strict=True)]
        binary = {*ours, *plain} <= {0, 1}
        for key, values in ((name, ours), (f"baseline_{name}", plain), (f"{name}_difference", differences)):
            figures[key] = sum(values) / len(values)
            if not binary:
                intervals[key] = jackknife_interval(_sums_by_prompt(prompts, values), truediv, lowest=-math.inf)
            elif values is not differences:
                intervals[key] = proportion_interval(values.count(1) * units / len(values), units)
            elif all(turn.fidelity == "identical" and not turn.divergence for turn in turns):
                intervals[key] = [0.0, 0.0]  # the same text on any prompt
            else:
                gained, lost = (values.count(change) * units / len(values) for change in (1, -1))
                intervals[key] = discordance_interval(gained, lost, units)
    return figures, intervals


def _sums_by_prompt(prompts: Sequence[tuple[int, ...]], values: Sequence[float]) -> list[tuple[float, int]]:
    """Each distinct prompt's total score, and its count of answers."""
    sums: dict[tuple[int, ...], tuple[float, int]] = {}
    for prompt, value in zip(prompts, values, strict=True):
        total, count = sums.get(prompt, (0.0, 0))
        sums[prompt] = total + value, count + 1
    return list(sums.values())


def count_answers(turns: Sequence[Turn]) -> dict[str, Answers]:
    """By metric."""
    scored = [turn for turn in turns if "scores" in turn.findings]
    return {
        name: Answers(
            scored=len(scored),
            cut=sum(_is_cut(turn.output) for turn in scored),
            unreadable=sum(name in turn.findings.get("unreadable", ()) for turn in scored),
            baseline_cut=sum(_is_cut(turn.baseline) for turn in scored),
            baseline_unreadable=sum(name in turn.findings.get("baseline_unreadable", ()) for turn in scored),
        )
        for name in (scored[0].findings["scores"] if scored else ())
    }


def of_answers(turns: Sequence[Turn]) -> Iterator[Finding]:
    """What lowers a score without being a wrong answer."""
    counts = count_answers(turns)
    first = next(iter(counts.values()), None)
    if first and (first.cut or first.baseline_cut):
        yield Finding(
            "cut_answers",
            f"{first.cut} of {first.scored} scored answers, and {first.baseline_cut} of plain decoding's, were cut at "
            "their length limit, which can lower the scores. data.max_new_tokens sets it for a row that has none.",
        )
    for name, count in counts.items():
        if count.unreadable or count.baseline_unreadable:
            yield Finding(
                "unreadable_answers",
                f"{name} could read no answer in {count.unreadable} of {count.scored} texts, and in "
                f"{count.baseline_unreadable} of plain decoding's. They score 0.",
            )
