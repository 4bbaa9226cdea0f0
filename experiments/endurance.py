"""Whether time and memory stay flat over one long call: python -m experiments.endurance

Every tenth of the requests is the same work. After each, a new engine does a fixed job, to show the machine's drift.
"""

import argparse

import psutil

from experiments.common import MODELS, MODELS_HELP, now, print_table
from specloop import Adaptive, Chain, Engine, NGram, Target
from specloop.data import load_prompts

PARTS = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="135M", help=MODELS_HELP)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=6)
    parser.add_argument("--adaptive", action="store_true")
    options = parser.parse_args()
    target = Target.from_pretrained(MODELS.get(options.target, options.target))
    assert target.tokenizer is not None
    texts, size = [target.tokenizer.encode(prompt.turns[0]) for prompt in load_prompts(None)], options.requests // PARTS
    part = [texts[index % len(texts)][: 2 + index % 9] for index in range(size)]

    def engine() -> Engine:
        policy = Adaptive() if options.adaptive else None
        return Engine(
            target,
            drafter=NGram(),
            tree=Chain(depth=2),
            policy=policy,
            batch_size=options.batch_size,
            prefix_cache=False,
        )

    def control() -> float:
        started = now()
        engine().generate(part[: 2 * options.batch_size], max_new_tokens=options.max_new_tokens)
        return now() - started

    control()
    rows, finished, steps, started = [], 0, 0, now()
    for delta in engine().stream(part * PARTS, max_new_tokens=options.max_new_tokens):
        finished, steps = finished + (delta.output is not None), steps + 1
        if delta.output is not None and finished % size == 0:
            per_step, megabytes = (now() - started) / steps, psutil.Process().memory_info().rss / 1e6
            rows.append((finished, per_step, per_step / control(), megabytes))
            steps, started = 0, now()
    header = ["requests done", "ms for each step of a request", "÷ the fixed job, first = 1", "resident MB"]
    table = [[done, f"{1000 * ms:.2f}", f"{ratio / rows[0][2]:.2f}", f"{mb:.0f}"] for done, ms, ratio, mb in rows]
    print_table(f"{target.name} with n-gram drafts at batch {options.batch_size}", target.device, header, table)


if __name__ == "__main__":
    main()
