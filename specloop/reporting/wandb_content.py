"""What a W&B run holds."""

import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from specloop.reporting.report import Report

_COLUMNS = ["id", "turn", "category", "prompt", "text", "finish_reason", "new_tokens", "steps", "identical", "fidelity"]


def fill(
    run: Any,
    results: Mapping[str, Any],
    outputs: Sequence[Mapping[str, Any]],
    history: Sequence[Mapping[str, float]],
    folder: Path,
) -> None:
    """The figures go first, so that they survive a failure in what follows."""
    import wandb

    if history:
        run.define_metric("train/*", step_metric="train/step")
    for point in history:
        run.log({f"train/{key}": value for key, value in point.items()})
    run.summary.update({key: results[key] for key in ("fidelity", "environment", "notes")})
    run.log(dict(_scalars(results)), commit=False)
    replayed = results["mode"] == "replay"
    table = wandb.Table(columns=[*_COLUMNS], data=[_table_row(output, replayed) for output in outputs])
    run.log({"outputs": table, **dict(_plots(folder))})
    if results.get("training") and (folder / "drafter").is_dir():
        checkpoint = wandb.Artifact(f"drafter-{run.id}", type="model", metadata={"config": results["config"]})
        checkpoint.add_dir(str(folder / "drafter"), skip_cache=True, policy="immutable")  # no copies of the weights
        run.log_artifact(checkpoint)


def _plots(folder: Path) -> Iterator[tuple[str, Any]]:
    import wandb
    from PIL import Image

    if (folder / "results.json").exists():
        for name, figure in Report(folder).figures().items():
            figure.savefig(png := io.BytesIO(), format="png")
            yield f"plots/{name}", wandb.Image(Image.open(png))
    if (folder / "report.html").exists():
        yield "report", wandb.Html((folder / "report.html").read_text(encoding="utf-8"), inject=False)


def _scalars(results: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    named = dict(results["metrics"])
    for key, bounds in results["intervals"].items():
        named |= zip((f"intervals/{key}_low", f"intervals/{key}_high"), bounds or (), strict=False)
    named |= {f"counts/{key}": count for key, count in results["counts"].items()}
    for row in results["by_depth"]:
        named |= {f"by_depth/{key}_{row['depth']}": row[key] for key in ("rate", "conditional_rate")}
    for category, row in results["by_category"].items():
        named |= {
            f"by_category/{category}/{key}": row[key]
            for key in ("acceptance_length", "acceptance_rate", "log_likelihood_difference")
        }
    for side, phases in results["seconds"].items():
        named |= {f"seconds/{side}_{phase}": seconds for phase, seconds in phases.items()}
    return ((key, value) for key, value in named.items() if isinstance(value, int | float))


def _table_row(output: Mapping[str, Any], replayed: bool) -> list[Any]:
    cells = {
        **output,
        "id": str(output["id"]),  # a column has one type, and a file's ids may not
        "new_tokens": len(output["token_ids"]),
        "steps": len(output["emitted_per_step"]),
        "identical": None if replayed else "baseline_token_ids" not in output,  # a replay compares nothing
    }
    return [cells.get(column) for column in _COLUMNS]
