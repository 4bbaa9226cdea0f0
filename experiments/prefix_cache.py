"""What the prefix cache saves a later turn, and several samples of one prompt: python -m experiments.prefix_cache"""

import argparse
from statistics import median

from experiments.common import MODELS, MODELS_HELP, print_table
from specloop import Engine, NGram, Output, Sampling, Target

RULE = "Answer briefly, name your sources, and say so when you are not sure."
QUESTIONS = ["What is the capital of France?", "And which river runs through it?"]
SAMPLES = 8

Chat = list[dict[str, str]]


def opening(target: Target, tokens: int) -> Chat:
    """A system prompt of about this many tokens, and the first question."""
    tokenizer = target.tokenizer
    assert tokenizer is not None
    rules = " ".join(f"Rule {number}: {RULE}" for number in range(tokens))
    system = tokenizer.decode(tokenizer.encode(rules[: 16 * tokens], add_special_tokens=False)[:tokens])
    return [{"role": "system", "content": str(system)}, {"role": "user", "content": QUESTIONS[0]}]


def second_turn(engine: Engine, chat: Chat, new_tokens: int) -> Output:
    """From an empty cache, so that only the first turn helps."""
    engine.clear_prefix_cache()
    (first,) = engine.generate([chat], max_new_tokens=new_tokens)
    longer = [*chat, {"role": "assistant", "content": first.text}, {"role": "user", "content": QUESTIONS[1]}]
    return engine.generate([longer], max_new_tokens=1)[0]


def prefilled_for_samples(engine: Engine, chat: Chat) -> str:
    engine.clear_prefix_cache()
    outputs = engine.generate([chat] * SAMPLES, max_new_tokens=2, sampling=Sampling(temperature=1))
    prefilled = sum(len(output.prompt_ids) - output.cached_tokens for output in outputs)
    return f"{prefilled} (prompt: {len(outputs[0].prompt_ids)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="135M", help=MODELS_HELP)
    parser.add_argument("--system", type=int, default=400, help="tokens of the system prompt")
    parser.add_argument("--new", type=int, default=32, help="the most tokens of the first answer")
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    target = Target.from_pretrained(MODELS.get(options.model, options.model))
    chat = opening(target, options.system)
    engines = {
        "off": Engine(target, drafter=NGram(), batch_size=SAMPLES, prefix_cache=False),
        "on": Engine(target, drafter=NGram(), batch_size=SAMPLES),
    }
    turns: dict[str, list[Output]] = {name: [] for name in engines}
    for repeat in range(1 + options.repeats):
        for name in sorted(engines, reverse=repeat % 2 == 1):
            turns[name].append(second_turn(engines[name], chat, options.new))
    # The first round warms up.
    seconds = {name: median(turn.time_to_first_token or 0 for turn in own[1:]) for name, own in turns.items()}
    rows = []
    for name, engine in engines.items():
        turn = turns[name][-1]
        timing = [f"{1000 * seconds[name]:.1f}", f"{seconds[name] / seconds['off']:.2f}"]
        cached = f"{turn.cached_tokens} of {len(turn.prompt_ids)}"
        rows.append([name, *timing, cached, prefilled_for_samples(engine, chat)])
    print_table(
        f"{target.name} with ngram and a system prompt of {options.system} tokens; medians of {options.repeats}",
        target.device,
        ["prefix cache", "turn 2: TTFT, ms", "÷ uncached", "cached tokens", f"tokens prefilled for {SAMPLES} samples"],
        rows,
    )


if __name__ == "__main__":
    main()
