"""Are guided outputs valid, and equal to plain guided decoding's?  python -m experiments.guided

Four schemas with 14 model-written prompts each, greedy and sampled. The judge is the jsonschema package.
"""

import json
import sys
from typing import Any

import jsonschema

import specloop
from experiments.common import MODELS


def record(**properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORD = {"type": "string", "minLength": 1, "maxLength": 16}
TASKS = [
    (
        "Give JSON with the name and birth year of {}.",
        record(name=WORD, born={"type": "integer", "minimum": 1000, "maximum": 2020}),
        "Ada Lovelace, Alan Turing, Marie Curie, Isaac Newton, Jane Austen, Frida Kahlo, Nelson Mandela, Emmy Noether, "
        "Charles Darwin, Grace Hopper, Niels Bohr, Mark Twain, Rosa Parks, Claude Monet",
    ),
    (
        'Give JSON with the sentiment of the review "{}" and whether to recommend it.',
        record(sentiment={"enum": ["positive", "negative", "mixed"]}, recommend={"type": "boolean"}),
        "Loved it, Broke in a day, Fine for the price, Never again, A real bargain, Too loud, Works as promised, "
        "Arrived late, Best soup in town, Dull and long, Pretty but slow, Five stars, Cold fries, Would buy again",
    ),
    (
        "Give a JSON list of two or three {}.",
        {"type": "array", "items": WORD, "minItems": 2, "maxItems": 3},
        "fruits, rivers, colours, planets, metals, birds, trees, sports, languages, cheeses, tools, spices, "
        "dances, fish",
    ),
    (
        "Give JSON with the airport code and the latitude of {}.",
        record(
            code={"type": "string", "pattern": "^[A-Z]{3}$"},
            position=record(latitude={"type": "number", "minimum": -90, "maximum": 90}),
        ),
        "Oslo, Lima, Cairo, Tokyo, Paris, Sydney, Nairobi, Denver, Madrid, Seoul, Dublin, Mumbai, Toronto, Lisbon",
    ),
]
MODES: dict[str, dict[str, Any]] = {"greedy": {}, "temperature 0.8": {"temperature": 0.8, "seed": 1}}


def is_valid(text: str, schema: dict[str, Any]) -> bool:
    try:
        jsonschema.validate(json.loads(text), schema)
    except (json.JSONDecodeError, jsonschema.ValidationError):
        return False
    return True


def main() -> None:
    target = specloop.Target.from_pretrained(MODELS["135M"])
    engines = [
        specloop.Engine(target, drafter=drafter, batch_size=16, prefix_cache=False)
        for drafter in (specloop.NGram(), None)
    ]
    cases = [(text.format(topic), schema) for text, schema, topics in TASKS for topic in topics.split(", ")]
    chats = [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}] for text, _ in cases]

    print("| sampling | prompts | finished | valid | equal to plain | accepted draft tokens |\n" + "| --- " * 6 + "|")
    invalid = []
    for mode, settings in MODES.items():
        sampling = [specloop.Sampling(json_schema=schema, **settings) for _, schema in cases]
        outputs, plain = (engine.generate(chats, max_new_tokens=48, sampling=sampling) for engine in engines)
        finished = [
            (output.text, schema)
            for output, (_, schema) in zip(outputs, cases, strict=True)
            if output.finish_reason == "stop"
        ]
        wrong = [text for text, schema in finished if not is_valid(text, schema)]
        equal = sum(ours.token_ids == theirs.token_ids for ours, theirs in zip(outputs, plain, strict=True))
        accepted = sum(sum(output.accepted_per_step) for output in outputs)
        counts = (mode, len(cases), len(finished), len(finished) - len(wrong), equal, accepted)
        print(f"| {' | '.join(map(str, counts))} |", flush=True)
        invalid += wrong
    if invalid:
        sys.exit(f"Invalid outputs: {invalid}")


if __name__ == "__main__":
    main()
