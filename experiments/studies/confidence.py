"""Confidence scheduling against plain decoding and each fixed tree, by batch size.

python -m experiments.studies.confidence --data question.jsonl --heads dspark=runs/heads/dspark/drafter
"""

import random
from typing import Any

from experiments.common import first_turns, print_table, with_interval
from experiments.studies.batch import SHORT_TASKS, figures, time_rounds
from experiments.studies.setting import drafters, load_target, parser_for, prompts_of
from specloop import BestFirstTree, Confidence, Engine

SIZES = (2, 4, 8)


def main() -> None:
    parser = parser_for(__doc__, limit=20, max_new_tokens=32)
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 4, 16])
    options = parser.parse_args()
    if len(options.heads) != 1:
        parser.error("give one head, with --heads")
    kind, target, tree = options.heads[0][0], load_target(options), BestFirstTree(nodes=8, depth=4)
    prompts, rows = first_turns(target, prompts_of(options, SHORT_TASKS)), []
    random.Random(0).shuffle(prompts)
    for size in options.batch_sizes:
        parts: dict[str, dict[str, Any]] = {"plain": {}}
        parts["confidence"] = dict(drafter=drafters(options)[kind], tree=tree, policy=Confidence())
        parts |= {f"{n} nodes": dict(drafter=drafters(options)[kind], tree=tree.within(nodes=n)) for n in SIZES}
        engines = {name: Engine(target, batch_size=size, prefix_cache=False, **each) for name, each in parts.items()}
        rounds = [prompts[start : start + size] for start in range(0, len(prompts), size)][: max(20 // size, 8)]
        timed = time_rounds(engines, rounds, options.max_new_tokens)
        speeds = {name: figures(each, timed["plain"])["speedup"] for name, each in timed.items()}
        best = max(speeds.keys() - {"confidence"}, key=speeds.__getitem__)
        paired = figures(timed["confidence"], timed[best])
        ratios = (f"{speeds[name]:.2f}" for name in list(parts)[1:])
        rows.append([size, len(rounds), *ratios, best, with_interval(paired["speedup"], paired["interval"])])
    header = ["batch", "rounds", "confidence ÷ plain", *(f"{n} nodes" for n in SIZES), "the best", "confidence ÷ it"]
    print_table(f"{kind} on {target.name}, with prefill", target.device, header, rows)


if __name__ == "__main__":
    main()
