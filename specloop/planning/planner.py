"""Which tree to draft, and up to which batch size."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from specloop.core.sampling import Sampling
from specloop.core.shapes import Chain, StaticTree, TreeShape
from specloop.core.tree import MAX_NODES
from specloop.engine import Engine, Output
from specloop.errors import SpecloopError, require_int
from specloop.evaluation.metrics import of_uncounted_repeats
from specloop.evaluation.rollout import Rollout
from specloop.evaluation.rounds import in_input_order
from specloop.findings import Finding
from specloop.planning.costs import CostModel
from specloop.planning.measure import conditions, deepest_chain, measure_costs, require_sizes
from specloop.planning.prediction import Prediction, price
from specloop.planning.trees import acceptance_by_rank, best_static_tree, comb
from specloop.planning.work import Work, drafter_of, replay_work
from specloop.rollouts.replay_guards import may_remember, require_replayable

_NOISY = Finding(
    "noisy_costs", "The timings scattered widely, so do not trust these predictions. Run it again on a quiet machine."
)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What `plan` returns: the predicted speed of each tree at each batch size.

    predictions         for each batch size: the engine's own tree, each chain, and each static tree.
    acceptance_by_rank  for each depth, as `best_static_tree` takes it.
    static_trees        the best for each node budget.
    costs               those given, or those that had to be measured.
    findings            what qualifies the predictions.
    """

    predictions: list[Prediction]
    acceptance_by_rank: list[list[float]]
    static_trees: dict[int, StaticTree]
    costs: CostModel
    findings: list[Finding] = field(default_factory=list)

    def predicted_best(self, batch_size: int, *, chain: bool = False) -> Prediction:
        """The prediction with the highest speed-up at this batch size, which may be below 1.

        With `chain`, only chains are considered.
        """
        found = [each for each in self.predictions if each.batch_size == batch_size]
        if not found:
            raise SpecloopError(f"this plan is for batch sizes {self.batch_sizes}, got {batch_size!r}")
        allowed = [each for each in found if isinstance(each.tree, Chain) or not chain]
        return max(allowed, key=lambda each: each.predicted_speedup)

    def predicted_best_depth(self, batch_size: int) -> int | None:
        """The depth of the best chain, or None if no chain is predicted to beat plain decoding."""
        best = self.predicted_best(batch_size, chain=True)
        return best.tree.depth if best.pays else None

    @property
    def batch_sizes(self) -> list[int]:
        """The batch sizes that the plan has predictions for, in ascending order."""
        return sorted({each.batch_size for each in self.predictions})

    @property
    def predicted_to_pay_at(self) -> int | None:
        """The largest of `batch_sizes` at which a tree is predicted to beat plain decoding, if there is one."""
        return max((size for size in self.batch_sizes if self.predicted_best(size).pays), default=None)

    @property
    def predicted_to_stop_paying_at(self) -> int | None:
        """The batch size tried next after `predicted_to_pay_at`. Speculation stops paying between the two."""
        paying = self.predicted_to_pay_at or 0
        return next((size for size in self.batch_sizes if size > paying), None)


def predict(engine: Engine, rollout: Rollout, costs: CostModel) -> Prediction:
    """Predict the engine's speed-up on the rollout's prompts, on the device where the costs were measured."""
    _require_fitting(costs, engine, rollout)
    return price(costs, replayed(engine, rollout), engine.tree, engine.config.batch_size)


def plan(
    engine: Engine,
    rollout: Rollout,
    *,
    costs: CostModel | None = None,
    depth: int = 6,
    width: int = 4,
    nodes: Sequence[int] = (4, 8, 16),
    batch_sizes: Sequence[int] = (1, 2, 4, 8),
    repeats: int = 7,
) -> Plan:
    """Predict the speed-up of the engine's own tree, of a chain of each depth, and of the best static trees.

    costs         measured anew, with `repeats` timings of each step, if there are none or they do not reach far enough.
    depth, width  the deepest chain or tree, if the drafter allows it, and the most children of a node.
    nodes         the budgets of the static trees, the root included.
    """
    check_options(engine, depth=depth, width=width, nodes=nodes, batch_sizes=batch_sizes, repeats=repeats)
    budgets, sizes = sorted(set(nodes)), sorted({engine.config.batch_size, *batch_sizes})
    if costs is not None:
        _require_fitting(costs, engine, rollout)
    depth = deepest_chain(engine, depth)

    turns = in_input_order(rollout.rounds(_with_tree(engine, comb(depth, width)), trace=len(rollout.outputs)))
    probed = [turn.output for turn in turns]
    rates = acceptance_by_rank([turn.output for turn in turns if not turn.repeat], depth, width)
    static_trees = {budget: best_static_tree(rates, nodes=budget) for budget in budgets}
    shapes: dict[object, TreeShape] = {}  # a static tree may turn out to be a chain
    for shape in [*map(Chain, range(1, depth + 1)), *static_trees.values(), engine.tree]:
        shapes.setdefault(tuple(shape.paths) if isinstance(shape, StaticTree) else shape, shape)
    works = {shape: replayed(_with_tree(engine, shape), rollout) for shape in shapes.values()}
    _require_nothing_learnt(_with_tree(engine, comb(depth, width)), rollout, probed)

    most_nodes = max(step.width for each in works.values() for work in each for step in work.steps)
    context = max(len(output.prompt_ids) + len(output.token_ids) for output in rollout.outputs)
    enough = costs and costs.covers(batch_size=sizes[-1], nodes=most_nodes, context=context)
    if costs is None or not enough or engine.tree.pruned > costs.dynamic:
        sampling = _sampling_of(engine, rollout)
        if costs is not None and (device := costs.conditions["device"]) != conditions(engine, sampling)["device"]:
            raise SpecloopError(
                f"the costs of {device} do not cover this plan, and timing this device would not stand for it; measure "
                f"them up to batch size {sizes[-1]}, {most_nodes} nodes and context {context}, with the engine's tree"
            )
        costs = measure_costs(
            engine, sampling=sampling, batch_sizes=sizes, nodes=most_nodes, context=context, repeats=repeats
        )
    predictions = [price(costs, each, shape, size) for size in sizes for shape, each in works.items()]
    findings = [*rollout.findings_with(engine, turns), *of_uncounted_repeats(turns)]
    if costs.noisy:
        findings.append(_NOISY)
    return Plan(
        predictions=predictions, acceptance_by_rank=rates, static_trees=static_trees, costs=costs, findings=findings
    )


def check_options(engine: Engine, **options: Any) -> None:
    """All that can be refused before there is a rollout."""
    drafter_of(engine)
    require_replayable(engine)
    for name, value in options.items():
        if name in ("nodes", "batch_sizes"):
            require_sizes(f"planning.{name}", value, 2 if name == "nodes" else 1)
        else:
            require_int(f"planning.{name}", value, 1)
    probe = 1 + options.get("depth", 1) * options.get("width", 1)
    if (most := max([probe, *options.get("nodes", ())])) > MAX_NODES:
        raise SpecloopError(
            f"planning.nodes, and 1 + planning.depth * planning.width, must be at most {MAX_NODES}; got {most}"
        )


def _with_tree(engine: Engine, shape: TreeShape) -> Engine:
    """Always a new shape, so that the drafter is attached to it whatever it served last."""
    return engine.variant(tree=copy.copy(shape))


def replayed(engine: Engine, rollout: Rollout) -> list[Work]:
    works = replay_work(engine, rollout)
    if not any(work.steps for work in works):
        raise SpecloopError("every answer ends at its first token, so no step would draft; raise max_new_tokens")
    return works


def _require_nothing_learnt(engine: Engine, rollout: Rollout, first: Sequence[Output]) -> None:
    """One drafter serves every replay. If it keeps what it reads, all but the first would score it on known answers."""
    drafter = drafter_of(engine)
    if may_remember(drafter) and any(
        again.trees != output.trees for again, output in zip(rollout.replay(engine, trace=True), first, strict=True)
    ):
        raise SpecloopError(
            f"drafter {drafter.name} drafted differently when the prompts were replayed again: it remembers answers, "
            "or draws at random, so a plan would flatter it. Sweep eval.mode=replay, or give `predict` a new drafter "
            "for each tree"
        )


def _require_fitting(costs: CostModel, engine: Engine, rollout: Rollout) -> None:
    """The device may differ: a laptop can replay for the costs of a GPU."""
    ours = conditions(engine, _sampling_of(engine, rollout))
    keys = ["target", "target_parameters", "drafter", "sampling"]
    if costs.conditions.get("device") == ours["device"]:  # another device may run one setting in other types
        keys += ["quantization", "kv_dtype"]
    for key in keys:
        if (theirs := costs.conditions.get(key)) != ours.get(key):
            raise SpecloopError(f"these costs were measured for the {key} {theirs}, and this is {ours.get(key)}")


def _sampling_of(engine: Engine, rollout: Rollout) -> Sampling:
    """A step's cost is measured for one kind of sampling, and rows may set their own."""
    kinds = {conditions(engine, each)["sampling"]: each for each in rollout.schedule.samplings}
    if len(kinds) > 1:
        raise SpecloopError(f"the prompts' own settings mix kinds of sampling ({'; '.join(kinds)}); plan each apart")
    return rollout.schedule.samplings[0]
