"""What a user waits for before decoding.

    python -m experiments.loading load experiment=smollm2_1_7b
    python -m experiments.loading prefill --matmul auto fbgemm

`load` builds the engine of those overrides in a fresh process, on Linux, and decodes a few tokens. The first run on a
machine also downloads the weights and builds the CPU's kernels, so run it twice. `prefill` is the time to the first
token.
"""

import argparse
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

import specloop
from experiments.common import MODELS, MODELS_HELP, SMALL_MODELS, interleaved_medians, now, print_table
from experiments.decodings import WARM_UP
from specloop import Engine, Target

_NEW_TOKENS = 16


def _load(overrides: list[str], prompt_tokens: int | None) -> tuple[torch.device, list[str]]:
    started = now()
    engine = specloop.build_engine(*overrides)
    loaded = now()
    prompt = WARM_UP if prompt_tokens is None else list(range(prompt_tokens))
    engine.generate([prompt], max_new_tokens=_NEW_TOKENS)
    figures = [loaded - started, now() - loaded, _peak_bytes() / 1e9]
    return engine.target.device, [engine.target.name, engine.target.execution, *(f"{each:.2f}" for each in figures)]


def _peak_bytes() -> int:
    """Resident, with the pages of mapped files. `getrusage` would count the parent's peak too."""
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def load(options: argparse.Namespace) -> None:
    started = now()
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        device, row = pool.submit(_load, options.overrides, options.prompt_tokens).result()
        seconds = now() - started
    header = ["target", "execution", "seconds to load", f"to decode {_NEW_TOKENS} tokens", "peak resident GB"]
    title = f"A fresh process with `{' '.join(options.overrides)}`"
    print_table(title, device, [*header, "seconds in all, with imports"], [[*row, f"{seconds:.2f}"]])


def prefill(options: argparse.Namespace) -> None:
    for model in options.models:
        targets = {each: Target.from_pretrained(MODELS.get(model, model), matmul=each) for each in options.matmul}
        target, generator = targets[options.matmul[0]], torch.Generator().manual_seed(0)
        jobs = {}
        for length in options.lengths:
            prompt = torch.randint(target.vocab_size, (length,), generator=generator).tolist()
            for matmul, each in targets.items():
                jobs[f"{matmul} {length}"] = partial(
                    Engine(each, prefix_cache=False).generate, [prompt], max_new_tokens=1
                )
        times = interleaved_medians(jobs, options.repeats)
        print_table(
            f"Milliseconds to the first token of {target.name}, by prompt length; medians of {options.repeats}",
            target.device,
            ["`target.matmul`", "execution", *map(str, options.lengths)],
            [
                [f"`{matmul}`", each.execution, *(f"{times[f'{matmul} {length}']:.1f}" for length in options.lengths)]
                for matmul, each in targets.items()
            ],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    measures = parser.add_subparsers(required=True)
    loading, prefilling = measures.add_parser("load"), measures.add_parser("prefill")
    loading.add_argument("overrides", nargs="*", default=["experiment=smollm2_1_7b"], help="as for specloop.train_eval")
    loading.add_argument(
        "--prompt-tokens", type=int, help="a prompt of this length, for its peak; default: a few words"
    )
    loading.set_defaults(measure=load)
    prefilling.add_argument("--models", nargs="+", default=SMALL_MODELS, help=MODELS_HELP)
    prefilling.add_argument("--matmul", nargs="+", default=["auto", "fbgemm"])
    prefilling.add_argument("--lengths", nargs="+", type=int, default=[32, 128, 512])
    prefilling.add_argument("--repeats", type=int, default=3)
    prefilling.set_defaults(measure=prefill)
    options = parser.parse_args()
    options.measure(options)


if __name__ == "__main__":
    main()
