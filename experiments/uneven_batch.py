"""Many short requests beside one long one, together and apart: python -m experiments.uneven_batch"""

import argparse
import random
from functools import partial

from experiments.common import MODELS, MODELS_HELP, interleaved_medians, print_table
from specloop import Engine, NGram, Sequences, Target


class Weighing(NGram):
    """Notes the most entries that the target's KV pool held."""

    entries = 0

    def start_request(self, sequences: Sequences, row: int) -> None:
        super().start_request(sequences, row)
        self.entries = max(self.entries, sequences.target_state.kv.store.shape[2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="135M", help=MODELS_HELP)
    parser.add_argument("--requests", type=int, default=63, help="the short ones")
    parser.add_argument("--short", type=int, default=32, help="prompt tokens")
    parser.add_argument("--long", type=int, default=8000, help="prompt tokens")
    parser.add_argument("--new", type=int, default=32, help="tokens of each request")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    target, rng = Target.from_pretrained(MODELS.get(options.model, options.model)), random.Random(0)
    lengths = [options.long] + [options.short] * options.requests
    long, *short = prompts = [rng.choices(range(target.vocab_size), k=length) for length in lengths]
    drafter = Weighing()
    engine = Engine(target, drafter=drafter, batch_size=len(prompts), prefix_cache=False)
    groups = {"short": short, "long": [long], "together": prompts}
    jobs = {name: partial(engine.generate, group, max_new_tokens=options.new) for name, group in groups.items()}
    times = interleaved_medians(jobs, options.repeats)
    tokens = sum(lengths) + len(lengths) * options.new
    ratios = times["together"] / (times["short"] + times["long"]), drafter.entries / tokens
    print_table(
        f"{options.requests} prompts of {options.short} random tokens and one of {options.long}, each with "
        f"{options.new} new tokens; {target.name} with ngram; medians of {options.repeats}",
        target.device,
        [*(f"{name}, s" for name in times), "together ÷ apart", "KV entries ÷ the lengths' sum"],
        [[f"{value:.2f}" for value in (*(time / 1000 for time in times.values()), *ratios)]],
    )


if __name__ == "__main__":
    main()
