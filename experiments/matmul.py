"""What each CPU matmul costs, by rows: python -m experiments.matmul

A job runs every linear layer of a model once. So the weights come from memory, as in a forward pass, and not from the
cache, as they would if one layer were timed in a loop.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from experiments.common import MODELS, MODELS_HELP, interleaved_medians, print_table
from specloop import Target
from specloop.target.matmul import PACKERS, Matmul, works_here

UNPACKED: dict[str, Callable[[Tensor, Tensor | None], Matmul | None]] = {
    "F.linear": lambda weight, _: partial(nn.functional.linear, weight=weight),
    "w @ x.T": lambda weight, _: lambda x: (weight @ x[0].T).T[None],
}


def run_layers(matmuls: Sequence[Matmul], inputs: Sequence[Tensor]) -> None:
    for matmul, x in zip(matmuls, inputs, strict=True):
        matmul(x)


@torch.inference_mode()
def print_matmuls(name: str, row_counts: Sequence[int], repeats: int) -> None:
    model = Target.from_pretrained(name, device="cpu", dtype="float32", matmul="torch").model
    # Rounded so that fbgemm takes every layer. Values do not change a matmul's time.
    weights = [layer.weight.copy_(layer.weight.half()) for layer in model.modules() if isinstance(layer, nn.Linear)]
    packers = UNPACKED | {packer: pack for packer, pack in PACKERS.items() if works_here(packer)}
    jobs = {}
    for packer, pack in packers.items():
        matmuls = [matmul for weight in weights if (matmul := pack(weight, None))]
        for rows in row_counts:
            by_width = {width: torch.randn(1, rows, width) for width in {weight.shape[1] for weight in weights}}
            jobs[f"{packer} {rows}"] = partial(run_layers, matmuls, [by_width[weight.shape[1]] for weight in weights])
    times = interleaved_medians(jobs, repeats)
    print_table(
        f"Milliseconds for the {len(weights)} linear layers of {name} in fp32, by rows; medians of {repeats}",
        model.device,
        ["matmul", *map(str, row_counts)],
        [[f"`{packer}`", *(f"{times[f'{packer} {rows}']:.2f}" for rows in row_counts)] for packer in packers],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), help=MODELS_HELP)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 2, 4, 8, 16, 64])
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    for model in options.models:
        print_matmuls(MODELS.get(model, model), options.rows, options.repeats)


if __name__ == "__main__":
    main()
