"""The HTML page: one file that needs nothing else, and whose policy lets no script run but its own."""

import base64
import hashlib
import html
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from specloop.errors import SpecloopError
from specloop.evaluation.results import Divergence
from specloop.reporting.charts import known
from specloop.reporting.stored import Row, Trial, printable
from specloop.storage import replacing

_PAGE = Path(__file__).parent


def render(rows: Sequence[Row], divergences: Sequence[Divergence] = (), **context: Any) -> str:
    script, style = ((_PAGE / name).read_text(encoding="utf-8") for name in ("turns.js", "style.css"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    by_turn = {(divergence.id, divergence.turn): divergence for divergence in divergences}
    turns = [_turn(row, by_turn.get((row.id, row.turn))) for row in rows]
    return _template().render(turns=turns, script=script, style=style, digest=digest, **context)


def framed(page: str) -> str:
    """In a frame of its own, so that neither the notebook's styles nor the page's reach the other."""
    source = html.escape(page.encode(errors="backslashreplace").decode())
    return f'<iframe title="specloop" srcdoc="{source}" style="width:100%;height:720px;border:0"></iframe>'


def save_page(page: str, path: Path) -> Path:
    if path.is_dir():
        raise SpecloopError(f"{path} is a folder; give the path of a file, such as {path / 'report.html'}")
    with replacing(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="backslashreplace")
    return path


def _turn(row: Row, divergence: Divergence | None) -> dict[str, Any]:
    """What page/turns.js reads."""
    return {
        **row.model_dump(include={"category", "turn", "prompt", "pieces", "trees", "tree_pieces", "error"}),
        "rejections": list(map(_rejection, row.trials or (), row.accepted_per_step)),
        "id": str(row.id),  # JavaScript would round a long integer
        "text": None if row.pieces else row.text,
        "tokens": len(row.token_ids),
        "finish": row.finish_reason,
        "emitted": row.emitted_per_step,
        "accepted": row.accepted_per_step,
        "proposed": row.proposed_per_step,
        "divergence": divergence and {"position": divergence.position, "kind": divergence.kind.replace("_", " ")},
    }


def _rejection(trials: Sequence[Trial], accepted: int) -> str:
    if len(trials) <= accepted:
        return ""
    last = trials[-1]
    stated = "" if last.draft_probability is None else f", and the drafter gave it {last.draft_probability:.2f}"
    rank = "" if last.rank is None else f" The right token had rank {last.rank} in the draft."
    return (
        f" Rejected at depth {len(trials)}: the target gave the first candidate a probability of "
        f"{last.target_probability:.2f}{stated}. The target's entropy was {last.target_entropy:.2f} nats.{rank}"
    )


@cache
def _template() -> jinja2.Template:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    pages.filters["printable"], pages.tests["known"] = printable, known
    return pages.get_template("report.html.jinja")
