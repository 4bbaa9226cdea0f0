"""The host's time for a step with a prefill and without, apart from the replay of its graph.

    python -m experiments.host_cost                            on a GPU
    python -m tests.simulated_cuda experiments.host_cost       on the simulated device, whose checks add to the time

The model has 32 narrow layers: the host's work depends on the count of layers, and not on their width.
"""

import argparse
import random
import time
from collections import defaultdict
from statistics import median
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM

from experiments.common import print_table
from specloop import Chain, Eagle3, Engine, Target
from specloop.target.tiny import tiny_config

BATCH = 4


def host_milliseconds(engine: Engine, requests: int) -> dict[bool, list[float]]:
    """Of each step, by whether it admitted and prefilled a request. The first steps capture, and are left out."""
    in_replays, replay = [0.0], torch.cuda.CUDAGraph.replay

    def timed_replay(graph: Any) -> None:
        started = time.perf_counter()
        replay(graph)
        torch.cuda.synchronize()
        in_replays[0] += time.perf_counter() - started

    rng, found = random.Random(0), defaultdict[bool, list[float]](list)
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", timed_replay):
        engine.add_request([0], max_new_tokens=6 * requests)  # it keeps the engine busy
        for step in range(4 * requests):
            if has_prefill := step % 4 == 0:
                engine.add_request(rng.choices(range(200), k=40), max_new_tokens=3)
            in_replays[0], started = 0.0, time.perf_counter()
            engine.step()
            if step >= 8:
                found[has_prefill].append(1000 * (time.perf_counter() - started - in_replays[0]))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=10)
    requests = parser.parse_args().requests
    config = tiny_config()
    config.num_hidden_layers, config.eos_token_id, config.name_or_path = 32, None, ""
    target = Target(AutoModelForCausalLM.from_config(config).cuda())
    rows = []
    for name, drafter in (("plain", None), ("Eagle3, depth 4", Eagle3(load_format="dummy"))):
        with Engine(
            target, drafter=drafter, tree=Chain(depth=4), batch_size=BATCH, max_length=512, prefix_cache=False
        ) as engine:
            found = host_milliseconds(engine, requests)
        rows.append([name, *(f"{median(found[has_prefill]):.2f}" for has_prefill in (True, False))])
    print_table("The host's median ms for a step", target.device, ["drafter", "with a prefill", "without"], rows)


if __name__ == "__main__":
    main()
