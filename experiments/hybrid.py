"""A tree's time and memory on a hybrid, at Qwen3.5's layer sizes: python -m experiments.hybrid"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile, record_function
from transformers import AutoConfig, AutoModelForCausalLM

from experiments.common import interleaved_medians, print_table
from experiments.step_cost import Fixed
from specloop import Chain, Engine, Target

NODES = (1, 8, 64)


def peak_bytes(build: Callable[[], Callable[[], object]], device: torch.device) -> int:
    """What an engine holds in torch's allocator once it is built, and the most that one more step adds."""
    if device.type == "cuda":
        before, step = torch.cuda.memory_allocated(), build()
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step = build()
        with record_function("step"):
            step()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    held = list(accumulate(event.nbytes() if event.name() == "[memory]" else 0 for event in events))
    return max(held[[event.name() for event in events].index("step") :])


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--context", type=int, default=128)
    options = parser.parse_args()
    kinds = ["linear_attention"] * 3 + ["full_attention"]
    config = AutoConfig.for_model("qwen3_5_text", num_hidden_layers=4, layer_types=kinds, vocab_size=1024)
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        target = Target.from_pretrained(folder)

    def step(nodes: int, context: int) -> Callable[[], object]:
        drafter = Fixed([0] * (nodes - 1), target.device) if nodes > 1 else None
        engine = Engine(
            target, drafter=drafter, tree=Chain(max(nodes - 1, 1)), max_length=context + 200, prefix_cache=False
        )
        engine.add_request(list(range(context)), max_new_tokens=200)
        engine.step(), engine.step()
        return engine.step

    step(1, 1)()  # what the target itself keeps from its first step is no tree's
    peaks = [peak_bytes(partial(step, nodes, 1), target.device) for nodes in NODES]
    times = interleaved_medians({str(nodes): step(nodes, options.context) for nodes in NODES}, options.repeats)
    state = 3 * 4 * config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
    rows = [
        [nodes, f"{time:.1f}", f"{time / times['1']:.2f}", f"{extra / 2**20:.1f}", f"{extra / (nodes * state):.3f}"]
        for nodes, time, extra in zip(NODES, times.values(), (peak - peaks[0] for peak in peaks), strict=True)
    ]
    print_table(
        f"Three delta layers and one of attention at Qwen3.5's sizes, with random weights and 1,024 tokens; "
        f"{target.execution}; context {options.context}; medians of {options.repeats}",
        target.device,
        ["nodes", "ms", "÷ 1 node", "peak MiB above 1 node", "÷ a state for each node"],
        rows,
    )


if __name__ == "__main__":
    main()
