"""What the lossless check sees in 16 bits: python -m experiments.lossless_check

Honest runs must pass and planted faults must be caught; it exits with 1 otherwise. On a CPU the target is lowered as
for a GPU, and its shapes are padded as there. Each fault gets one batch of prompts.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from experiments.common import MODELS, MODELS_HELP, first_turns, print_table, say
from specloop import Engine, StaticTree, Target, TokenRecycling
from specloop.data import load_prompts
from specloop.evaluation.divergence import Divergence
from specloop.evaluation.lossless import Check, LosslessCheck
from specloop.target import Block, ModelState
from specloop.target.flat_block import FlatBlock

Results = list[tuple[Check | None, Divergence | None]]

HEADER = ("Type", "Fault", "Outputs", "Failed", "By ops", "By logits", "Op error, ulps", "Logit error", "Its limit")


def with_spoilt_trees(spoil: Callable[[Block], Block]) -> AbstractContextManager[Any]:
    """The target's trees alone: a drafter's own passes stay sound."""

    class Spoilt(Block):
        @classmethod
        def after(cls, *arguments: Any, **options: Any) -> Any:
            return spoil(Block.after(*arguments, **options))

    return mock.patch("specloop.engine.step.Block", Spoilt)


def siblings_see_each_other(block: Block) -> Block:
    return replace(block, visible=torch.ones_like(block.visible).tril())


def positions_by_node_number(block: Block) -> Block:
    order = torch.arange(block.depths.shape[1], device=block.depths.device)
    return replace(block, depths=order.expand_as(block.depths).contiguous())


def missing_every_32nd_entry() -> AbstractContextManager[Any]:
    """In SDPA's mask, for draft nodes. They still see the first entry, which takes most of the attention."""
    sound_bias = FlatBlock.bias

    def bias(flat: FlatBlock, span: Any, group: int, dtype: torch.dtype) -> Tensor:
        sound = sound_bias(flat, span, group, dtype)
        if flat.block.is_text:
            return sound
        entries = torch.arange(sound.shape[3], device=sound.device)
        missed = (entries % 32 == 31) & (entries < flat.block.starts[flat.live_rows, None])
        is_draft = torch.arange(sound.shape[2], device=sound.device) % flat.width > 0
        return sound.masked_fill(missed[:, None, None] & is_draft[:, None], -torch.inf)

    return mock.patch.object(FlatBlock, "bias", bias)


FAULTS: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "draft nodes miss every 32nd entry": missing_every_32nd_entry,
    "siblings see each other": partial(with_spoilt_trees, siblings_see_each_other),
    "positions go by node number": partial(with_spoilt_trees, positions_by_node_number),
    "the path is not kept": partial(mock.patch.object, ModelState, "keep_path", lambda *_: None),
}


@contextmanager
def lowering_for_a_gpu() -> Iterator[None]:
    """torch's matmuls over merged weights, and no native programs."""
    with (
        mock.patch("specloop.target.runner._is_gpu", lambda device: True),
        mock.patch("specloop.target.matmul.works_here", lambda name: False),
    ):
        yield


def checked(target: Target, prompts: Sequence[list[int]], tokens: int, batch_size: int, backend: str) -> Results:
    """As one round, so that every output is checked."""
    engine = Engine(
        target, drafter=TokenRecycling(), tree=StaticTree(), batch_size=batch_size, backend=backend, prefix_cache=False
    )
    engine = engine.variant(static=True)
    requests = engine.make_requests(prompts, max_new_tokens=tokens, trace=True)
    outputs, baselines = (each.run(requests).outputs for each in (engine, engine.variant(drafter=None)))
    return LosslessCheck(engine)(requests, outputs, baselines)


def count_failures(results: Results) -> int:
    return sum(
        check is None or check.failed or (parts is not None and parts.kind == "fault") for check, parts in results
    )


def figures(results: Results) -> list[object]:
    def largest(values: list[float | None]) -> str:
        return f"{max(torch.inf if value is None else value for value in values):.3g}"

    checks = [check for check, _ in results if check is not None]
    return [
        len(results),
        count_failures(results),
        sum(check.op_fault is not None for check in checks),
        sum(check.target_fault is not None for check in checks),
        largest([check.op_ulps for check in checks]),
        largest([check.error for check in checks]),
        largest([check.tolerance for check in checks]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="135M", help=MODELS_HELP)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16"])
    parser.add_argument("--prompts", type=int, default=50, help="of the honest run")
    parser.add_argument("--tokens", type=int, default=16, help="in each answer")
    parser.add_argument("--batch-size", type=int, default=4)
    options = parser.parse_args()
    rows, as_expected = [], True
    for dtype in options.dtypes:
        with lowering_for_a_gpu():
            target = Target.from_pretrained(MODELS.get(options.model, options.model), dtype=dtype)
        say(f"{dtype}: {target.runner.kind}")
        prompts = first_turns(target, load_prompts(limit=options.prompts))
        cases: dict[str, Callable[[], AbstractContextManager[Any]]] = {"none": nullcontext, **FAULTS}
        for name, planted in cases.items():
            honest = planted is nullcontext
            backend = "torch" if planted is missing_every_32nd_entry else "auto"
            asked = prompts if honest else prompts[: options.batch_size]
            with planted():
                results = checked(target, asked, options.tokens, options.batch_size, backend)
            as_expected &= (count_failures(results) == 0) == honest
            rows.append([dtype, name, *figures(results)])
            say(*rows[-1], sep="  ")
    print_table(f"The lossless check on {target.name}", target.device, HEADER, rows)
    if not as_expected:
        raise SystemExit("an honest run failed, or a fault was missed")


if __name__ == "__main__":
    main()
