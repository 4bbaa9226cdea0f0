"""Awkward text, written by other libraries in any layout, format and encoding, comes back as it was."""

import csv
import gzip
import io
import json
import random

import pytest

from specloop.data import load_prompts
from specloop.errors import SpecloopError

PIECES = [*",;|\"'\t\n \u2028\u2029\x85\x0c\xa0{}[]\\é中😀", "```", "\n\n", '""', "null", "NA", "007", "prompt", "id"]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def say(role, content):
    return {"role": role, "content": content}


# From two texts: the row, and its (turns, context, reply).
LAYOUTS = [
    lambda a, b: ({"prompt": a, "answer": b}, ((a,), (), b)),
    lambda a, b: ({"turns": [a, b]}, ((a, b), (), None)),
    lambda a, b: ({"instruction": a, "input": b, "output": a}, ((f"{a}\n\n{b}",), (), a)),
    lambda a, b: ({"messages": [say("system", b), say("user", a)]}, ((a,), (say("system", b),), None)),
    lambda a, b: ({"conversations": [{"from": "human", "value": a}, {"from": "gpt", "value": b}]}, ((a,), (), b)),
]


def awkward(rng):
    pieces = [*rng.choices(PIECES, k=rng.randrange(6)), "x"]
    rng.shuffle(pieces)
    return "".join(pieces)


def as_text(rng, rows, suffix):
    if suffix == "jsonl":
        return rng.choice(["\n", "\n\n"]).join(json.dumps(row, ensure_ascii=rng.random() < 0.5) for row in rows)
    if suffix == "json":
        return json.dumps(rng.choice([rows, {"data": rows}]), ensure_ascii=False, indent=rng.choice([None, 2]))
    text = io.StringIO()
    text.write(rng.choice(["", "\n", "My prompts\n\n"]))
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(text, delimiter=rng.choice(",;\t|"), quoting=quoting, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows([cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows)
    return text.getvalue()


def draw(rng, suffix):
    layout, spell = rng.choice(LAYOUTS), rng.choice([str.lower, str.upper, str.title])
    rows, expected = zip(*(layout(awkward(rng), awkward(rng)) for _ in range(rng.randint(1, 4))), strict=True)
    rows = [{spell(key): value for key, value in row.items()} for row in rows]
    if suffix == "parquet":
        pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO())
        return buffer.getvalue(), expected
    if suffix == "txt":
        texts = [awkward(rng).replace("\n", " ") for _ in rows]
        text, expected = "\n".join(f"Say {text}" for text in texts), [((f"Say {text}",), (), None) for text in texts]
    else:
        text = as_text(rng, rows, suffix)
    text = rng.choice(["{}", "{}\n\n", "```\n{}\n```\n"]).format(text)
    return text.replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(rng.choice(ENCODINGS)), expected


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "txt", "parquet"])
def test_round_trip(write, suffix):
    for seed in range(150):
        rng = random.Random(seed)
        data, expected = draw(rng, suffix)
        path = write(f"p.{suffix}.gz", gzip.compress(data)) if rng.random() < 0.2 else write(f"p.{suffix}", data)
        assert [(p.turns, p.context, p.reply) for p in load_prompts(path)] == list(expected), seed


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "txt", "parquet"])
def test_damage_is_never_a_crash(write, suffix):
    refused = 0
    for seed in range(150):
        rng = random.Random(seed)
        data, _ = draw(rng, suffix)
        cut = rng.randrange(len(data))
        path = write(f"p.{suffix}", data[:cut] + rng.choice([b"", rng.randbytes(1) + data[cut + 1 :]]))
        try:
            load_prompts(path)
        except SpecloopError as error:
            assert str(error).startswith(str(path)), seed
            refused += 1
    assert refused > 20
