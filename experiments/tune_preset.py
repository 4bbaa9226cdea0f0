"""A faster tree and drafter for a draft-model preset: python -m experiments.tune_preset experiment=smollm2_1_7b_q4

Greedy, at batch 1, on bundled prompts. First it changes one size of the preset's dynamic tree at a time, and keeps what
planning predicts to be faster, from a replay and this machine's step costs. Then the preset races, live, against the
best trees, and against each variant of the drafter with the best tree. Measure the winner again on other prompts.
"""

import argparse
from collections.abc import Mapping, Sequence

import specloop
from experiments import preset_speed
from experiments.common import first_turns, print_table, say
from experiments.presets import QUANTISED_PRESET, TREE_KEYS
from experiments.trees import print_race, race
from specloop import DynamicTree, Engine, Merged, NGram, SuffixDecoding
from specloop.evaluation import Rollout
from specloop.planning import Prediction, measure_costs, predict

_SIZES: dict[str, list[float]] = dict(
    nodes=[4, 6, 8, 12, 16],
    expand_above=[0.0, 0.15, 0.3],
    depth=[3, 4, 6],
    top_k=[1, 2, 3, 4],
    keep_above=[0.0, 0.03, 0.08],
)
_VARIANTS = [
    "drafter.quantization=q4_0",
    "drafter.vocab_size=null",
    "drafter.vocab_size=8192",
    "drafter.vocab_size=24576",
]
_LOOKUPS = {"suffix": SuffixDecoding, "ngram": NGram}
_PRESET = "the preset"


def with_tree(engine: Engine, tree: DynamicTree) -> Engine:
    return Engine(engine.target, drafter=engine.drafter, tree=tree, prefix_cache=False)


def predicted_trees(
    engine: Engine, rollout: Rollout, sizes: Mapping[str, Sequence[float]], options: argparse.Namespace
) -> list[Prediction]:
    """Every tree that a coordinate search tried, best first."""
    best = {key: getattr(engine.tree, "width" if key == "top_k" else key) for key in TREE_KEYS}
    largest = {key: int(max(best[key], *sizes[key])) for key in ("nodes", "depth", "top_k")}
    context = max(len(output.prompt_ids) + len(output.token_ids) for output in rollout.outputs)
    timed = with_tree(engine, DynamicTree(**largest))
    costs = measure_costs(timed, batch_sizes=[1], nodes=largest["nodes"], context=context, repeats=options.repeats)
    if costs.noisy:
        say("the step costs are noisy: time them again on a quiet machine")
    tried: dict[str, Prediction] = {}

    def predicted_speed(shape: dict[str, float]) -> float:
        tree = DynamicTree(**shape)  # type: ignore[arg-type]
        if repr(tree) not in tried:
            tried[repr(tree)] = predict(with_tree(engine, tree), rollout, costs)
            say(f"{tree!r}: predicted {tried[repr(tree)].predicted_speedup:.3f}")
        return tried[repr(tree)].predicted_speedup

    for _ in range(options.sweeps):
        for key, values in sizes.items():
            best = max([best, *(best | {key: value} for value in values)], key=predicted_speed)
    return sorted(tried.values(), key=lambda each: -each.predicted_speedup)


def entrants(preset: Engine, trees: Sequence[DynamicTree], options: argparse.Namespace) -> dict[str, Engine]:
    best = trees[0]
    engines = {_PRESET: preset} | {repr(tree): with_tree(preset, tree) for tree in trees}
    for variant in options.variants:
        engine = specloop.build_engine(*options.overrides, *variant.split())
        engines[f"`{variant}`, {best!r}"] = with_tree(engine, best)
    assert preset.drafter is not None
    for name in options.merge:
        merged = Merged(_LOOKUPS[name](), preset.drafter)
        engines[f"merged with `{name}`, {best!r}"] = Engine(
            preset.target, drafter=merged, tree=best, prefix_cache=False
        )
    return engines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", default=[f"experiment={QUANTISED_PRESET}"], help="as for train_eval")
    for key, values in _SIZES.items():
        parser.add_argument(f"--{key.replace('_', '-')}", nargs="+", type=type(values[0]), default=values)
    parser.add_argument("--sweeps", type=int, default=1, help="over the tree's sizes; 0 keeps the preset's tree")
    parser.add_argument("--prompts", type=int, default=8, help="that are replayed")
    parser.add_argument("--repeats", type=int, default=5, help="timings of each step cost")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument("--trees", type=int, default=2, help="how many of the best predicted trees race")
    parser.add_argument("--variants", nargs="*", default=_VARIANTS, help="each is overrides with spaces between")
    parser.add_argument("--merge", nargs="*", choices=list(_LOOKUPS), default=list(_LOOKUPS))
    parser.add_argument("--seconds", type=float, default=80, help="of the race; 0 leaves it out")
    options = parser.parse_args()

    preset = specloop.build_engine(*options.overrides, "engine.prefix_cache=false", "engine.batch_size=1")
    if not isinstance(preset.tree, DynamicTree) or preset.drafter is None:
        parser.error("the overrides must give a drafter and tree=dynamic")
    target, trees = preset.target, [preset.tree]
    if options.sweeps:
        prompts = first_turns(target, preset_speed.tuning_prompts(options.prompts))
        rollout = Rollout(target, prompts, max_new_tokens=options.max_new_tokens)
        found = predicted_trees(preset, rollout, {key: vars(options)[key] for key in _SIZES}, options)
        rows = [[repr(each.tree), f"{each.acceptance_length:.2f}", f"{each.predicted_speedup:.3f}"] for each in found]
        title = f"Trees for {target.name}, replayed on {len(prompts)} bundled prompts, best first"
        print_table(title, target.device, ["tree", "acceptance length", "predicted speed-up, with prefill"], rows)
        trees = [each.tree for each in found[: options.trees] if isinstance(each.tree, DynamicTree)]
    if options.seconds > 0:
        prompts = first_turns(target, preset_speed.tuning_prompts(60))
        requests = preset_speed.greedy_requests(preset, prompts, options.max_new_tokens)
        methods = preset_speed.methods_for(entrants(preset, trees, options))
        runs = race(methods, _PRESET, requests, options.seconds)
        print_race(f"`{' '.join(options.overrides)}`, live", target, runs, _PRESET)


if __name__ == "__main__":
    main()
