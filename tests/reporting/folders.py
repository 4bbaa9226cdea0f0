"""Run folders made up from the documented format, with no model."""

import json

MARKUP = '</script><img src=x onerror="window.hacked=1"><b>$\\frac$ {{ 7*7 }}</b><!--'
PROMPTS = [[2, 1, 3], [1, 1], [4, 1, 1, 2], [3, 3], [1, 2, 1], [2, 2, 2, 1]]


def row(number, emitted, **fields):
    """A chain of 3 whose steps emit `emitted` tokens each."""
    count = 1 + sum(emitted)
    pieces = [f" w{position}" for position in range(count)]
    return {
        "format": 1,
        "id": number,
        "category": "ab"[number % 2],
        "turn": 0,
        "prompt_ids": [number, 7],
        "prompt": f"question {number}",
        "token_ids": list(range(count)),
        "pieces": pieces,
        "text": "".join(pieces),
        "finish_reason": "length",
        "emitted_per_step": emitted,
        "accepted_per_step": [each - 1 for each in emitted],
        "proposed_per_step": [3] * len(emitted),
        **fields,
    }


def write_run(folder, rows=PROMPTS, *, config=(), metrics=(), intervals=(), seconds=None, **others):
    """`rows` are rows, or their `emitted`. `seconds` gives (speculative, plain) for each row's round."""
    rows = [each if isinstance(each, dict) else row(number, each) for number, each in enumerate(rows)]
    rounds = [
        dict(new_tokens=count, seconds=ours, baseline_new_tokens=count, baseline_seconds=plain)
        for count, (ours, plain) in zip((len(each["token_ids"]) for each in rows), seconds or (), strict=False)
    ]
    speedup = seconds and sum(plain for _, plain in seconds) / sum(ours for ours, _ in seconds)
    categories = {each["category"]: [r for r in rows if r["category"] == each["category"]] for each in rows}
    results = {
        "format": 1,
        "config": {
            "drafter": {"_target_": "specloop.NGram"},
            "tree": {"_target_": "specloop.Chain", "depth": 3},
            "sampling": {"temperature": 0.0, "seed": 0},
            "data": {"max_new_tokens": 16},
            "engine": {"batch_size": 1},
            "policy": {"_target_": None},
            "eval": {"arrival_rate": None},
            **dict(config),
        },
        "environment": {"target": "tiny", "device": "a CPU", "graphs": False},
        "fidelity": "identical",
        "metrics": {**_rates(rows), "speedup": speedup, **dict(metrics)},
        "intervals": {"acceptance_length": None, **dict(intervals)},
        "counts": _counts(rows),
        "by_depth": [{"depth": 1, "rate": 0.5, "conditional_rate": 0.625}],
        "by_category": {name: {**_rates(each), "counts": _counts(each)} for name, each in categories.items()},
        "rounds": rounds,
        **others,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results))
    (folder / "outputs.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    return folder


def write_gains_and_losses(folder):
    """After the whole run's unclear speed-up come a gain, a loss, and a category whose intervals are vast."""
    speedups = {"gain": (2.0, [1.5, 2.5]), "loss": (0.5, [0.4, 0.6]), "vast": (1.25, [0.1, 9.0])}
    by_category = {
        name: {
            "acceptance_length": 2.0,
            "speedup": speedup,
            "intervals": {"speedup": bounds, "acceptance_length": [1.0, 4 * bounds[1]]},
            "counts": _counts([row(0, [2])]),
        }
        for name, (speedup, bounds) in speedups.items()
    }
    bins = [dict(trials=7, draft_probability=0.05, right=0.0), dict(trials=1200, draft_probability=0.99, right=1.0)]
    return write_run(
        folder,
        metrics={"speedup": 1.1, "time_per_token_median": 0.01},
        intervals={"speedup": [0.9, 1.3], "time_per_token_median": [0.005, 0.2]},
        by_category=by_category,
        diagnosis={"steps": 9, "rejections": 3, "wider": {}, "deeper": 0.1, "calibration": bins},
    )


def _counts(rows):
    sums = {key: sum(sum(each[f"{key}_per_step"]) for each in rows) for key in ("emitted", "accepted", "proposed")}
    steps, failed = sum(len(each["emitted_per_step"]) for each in rows), sum("error" in each for each in rows)
    turns = dict(turns=len(rows), identical_turns=len(rows) - failed, failed_turns=failed)
    return {**turns, **sums, "steps": steps, "new_tokens": sums["emitted"] + len(rows)}


def _rates(rows):
    counts = _counts(rows)
    return {
        "acceptance_length": counts["emitted"] / counts["steps"] if counts["steps"] else None,
        "acceptance_rate": counts["accepted"] / counts["proposed"] if counts["proposed"] else None,
    }
