"""Why drafts fail, for the traced turns, worked out once all is timed. docs/metrics.md defines each figure."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget
from specloop.core.tree import EMPTY, DraftTree
from specloop.drafters import Drafter
from specloop.drafters.base import WrappedDrafter
from specloop.engine import Engine, Output, Request
from specloop.errors import SpecloopError
from specloop.evaluation.likelihood import TeacherForcing
from specloop.evaluation.results import Calibration, Diagnosis
from specloop.evaluation.rounds import Turn
from specloop.rollouts.replay import Recording, replay
from specloop.rollouts.replay_guards import require_replayable, require_whole

_WIDTHS, _BINS = (2, 4, 8, 16), 10
Path = tuple[int, ...]


def diagnose(engine: Engine, asked: Sequence[tuple[Request, Turn]]) -> None:
    """Gives each turn its `trials`: for each step, the first candidate at each depth that was on trial.

    A trial is `deepest` at the tree's last level, and `greedy` at temperature 0. The drafter's probabilities come from
    drafting the turns again. They are left out of a step whose draft differs the second time.
    """
    if engine.drafter is None or not asked:
        return
    listener = _Listener(engine.drafter, {request.stream: turn.output for request, turn in asked})
    # A drafter that learned online no longer has the weights that drafted the timed trees.
    if not engine.drafter.needs_static_tree and engine.learner is None:
        with suppress(SpecloopError):  # the draft's probabilities are then left out
            _draft_again(engine, listener, asked)
    for request, turn in asked:
        turn.findings["trials"] = _trials(engine, request, turn.output, listener)


def _draft_again(engine: Engine, listener: "_Listener", asked: Sequence[tuple[Request, Turn]]) -> None:
    """By replay where that gives the timed steps, since it is much cheaper."""
    require_whole(engine.target)
    again = engine.variant(drafter=listener, graphs=False, overlap=False, prefix_cache=False)
    asked = [(replace(request, trace=False), turn) for request, turn in asked if any(turn.output.tried_per_step)]
    try:
        require_replayable(engine)
        listener.forget_requests()
        for request, turn in asked:
            replay(again, [Recording.read(engine.target, request, turn.output.token_ids, listener.taps)])
            if not listener.found:  # it does not draft through `draft_tree`
                return
    except SpecloopError:
        listener.forget_requests()
        again.run([request for request, _ in asked])


def _paths(tokens: Sequence[int], parents: Sequence[int]) -> list[Path | None]:
    paths: list[Path | None] = [()]
    for token, parent in zip(tokens[1:], parents[1:], strict=True):
        before = None if EMPTY in (token, parent) else paths[parent]
        paths.append(None if before is None else (*before, token))
    return paths


def _steps(output: Output) -> Iterator[tuple[int, int, dict[Path, list[int]]]]:
    """For each step: the new tokens before it, its depths on trial, and each node's children by its path."""
    done = 1
    for tree, emitted, tried in zip(output.trees or (), output.emitted_per_step, output.tried_per_step, strict=False):
        children = defaultdict(list)
        for path in filter(None, _paths(tree["tokens"], tree["parents"])):
            children[path[:-1]].append(path[-1])
        yield done, tried, children
        done += emitted


class _Listener(WrappedDrafter):
    """Keeps what the drafter made of the timed candidates, where its draft is the timed one again."""

    def __init__(self, drafter: Drafter, outputs: dict[int, Output]) -> None:
        super().__init__(drafter)
        self.found: dict[tuple[int, int, int], tuple[float, int | None]] = {}  # by stream, root and depth
        self._outputs = outputs
        self._timed = {(key, done): step for key, output in outputs.items() for done, *step in _steps(output)}

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        levels: list[tuple[DraftTree, slice, Tensor]] = []
        tree = super().propose(sequences, replace(budget, listen=lambda *level: levels.append(level)))
        counts = (sequences.lengths - sequences.prompt_lengths).tolist()
        for row, place in enumerate(zip(sequences.params.stream.tolist(), counts, strict=True)):
            if levels and place in self._timed and sequences.active[row]:
                self._keep(row, place, tree, levels)
        return tree

    def _keep(
        self, row: int, place: tuple[int, int], tree: DraftTree, levels: list[tuple[DraftTree, slice, Tensor]]
    ) -> None:
        step: Any = self._timed[place]
        (tried, children), answer = step, self._outputs[place[0]].token_ids[place[1] :]
        drafted = _paths(tree.tokens[row].tolist(), tree.parents[row].tolist())
        if any((*path, child) not in drafted for path in children for child in children[path]):
            return
        for depth, (grown, nodes, logits) in enumerate(levels[:tried]):
            paths, right = _paths(grown.tokens[row].tolist(), grown.parents[row].tolist())[nodes], (*answer[:depth],)
            if right in paths and right in children:
                q = logits[row, min(paths.index(right), logits.shape[1] - 1)].float().softmax(0)
                rank = int((q > q[answer[depth]]).sum()) + 1 if q[answer[depth]] > 0 else None
                self.found[(*place, depth)] = float(q[children[right][0]]), rank


def _trials(engine: Engine, request: Request, output: Output, listener: _Listener) -> list[list[dict[str, Any]]]:
    tokens, steps, by_position = output.token_ids, list[list[dict[str, Any]]](), {}
    for done, tried, children in _steps(output):
        steps.append([])
        for depth in range(tried):
            right = tokens[done + depth]
            if not (offered := children.get(tuple(tokens[done : done + depth]))):
                break
            among_offered = offered.index(right) + 1 if right in offered else None
            probability, rank = listener.found.get((request.stream, done, depth), (None, among_offered))
            by_position[done + depth] = trial = dict(
                draft_token=offered[0], right_token=right, candidates=len(offered), draft_probability=probability
            )
            steps[-1].append(trial)
            trial |= {
                "rank": rank,
                "deepest": depth + 1 == engine.tree.depth,
                "greedy": not request.sampling.temperature,
            }
    for span, logits in TeacherForcing(engine.target, request.prompt_ids, len(tokens)).logits(tokens):
        p = logits.float().softmax(1)
        for position, (row, entropy) in enumerate(zip(p, torch.special.entr(p).sum(1), strict=True), span.start):
            if position in by_position:
                trial = by_position[position]
                trial |= {"target_probability": float(row[trial["draft_token"]]), "target_entropy": float(entropy)}
    return steps


def diagnosis_figures(turns: Sequence[Turn]) -> Diagnosis | None:
    steps = [
        (trials, accepted)
        for turn in turns
        for trials, accepted in zip(turn.findings.get("trials", ()), turn.output.accepted_per_step, strict=False)
    ]
    if not steps:
        return None
    rejections = [trials[-1] for trials, accepted in steps if len(trials) > accepted]
    bins = defaultdict(list)
    # A sampled token is right by its noise, and not by its rank or its probability.
    for trial in (trial for trials, _ in steps for trial in trials if trial["greedy"] and trial["draft_probability"]):
        bins[min(int(trial["draft_probability"] * _BINS), _BINS - 1)].append(trial)
    # A step that filled the depth would try one more token, as likely to be accepted as others after an accepted one.
    later = [depth < accepted for trials, accepted in steps for depth in range(1, len(trials))]
    later = later or [accepted > 0 for trials, accepted in steps if trials]
    ran_out = sum(0 < len(trials) == accepted and trials[-1]["deepest"] for trials, accepted in steps)
    return Diagnosis(
        steps=len(steps),
        rejections=len(rejections),
        wider={
            str(width): sum((each["rank"] or width + 1) <= width for each in rejections) / len(steps)
            for width in (_WIDTHS if bins else ())
        },
        deeper=ran_out / len(steps) * sum(later) / max(len(later), 1),
        calibration=[
            Calibration(
                trials=len(trials),
                draft_probability=sum(each["draft_probability"] for each in trials) / len(trials),
                right=sum(each["draft_token"] == each["right_token"] for each in trials) / len(trials),
            )
            for _, trials in sorted(bins.items())
        ],
    )
