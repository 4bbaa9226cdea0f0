"""The server's throughput beside `generate`'s, and its memory, with clients that drop: python -m experiments.serving"""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import psutil

from experiments.common import first_turns, interleaved_medians, print_table
from specloop import build_engine
from specloop.data import load_prompts

CLIENTS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="smollm2_135m")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    overrides, limit = [f"target={options.target}", "engine.batch_size=16", "tree.depth=2"], options.max_new_tokens
    engine = build_engine(*overrides, "engine.prefix_cache=false")  # the server's clients share none either
    prompts = first_turns(engine.target, load_prompts(None, limit=CLIENTS))
    expected = [output.text for output in engine.generate(prompts, max_new_tokens=limit)]
    command = [sys.executable, "-m", "specloop.serve", *overrides, "serve.port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(CLIENTS) as pool:
        assert server.stdout is not None
        *_, model, _, url = server.stdout.readline().split()
        client, sizes = openai.OpenAI(base_url=url, api_key="none", max_retries=0), list[float]()

        def ask(number: int, *, drops: bool) -> None:
            asked = client.completions.create(
                model=model, prompt=prompts[number], max_tokens=limit, temperature=0, stream=True
            )
            with asked as stream:
                if drops and number % 4 == 0:
                    next(stream)
                elif "".join(chunk.choices[0].text for chunk in stream) != expected[number]:
                    raise SystemExit(f"answer {number} is not generate's")

        def serve(*, drops: bool = False) -> None:
            list(pool.map(partial(ask, drops=drops), range(CLIENTS)))
            sizes.append(psutil.Process(server.pid).memory_info().rss / 1e6)

        try:
            generate = partial(engine.generate, prompts, max_new_tokens=limit)
            jobs = {"generate": generate, "served": serve, "dropping": partial(serve, drops=True)}
            times = interleaved_medians(jobs, options.repeats)  # type: ignore[arg-type]
        finally:
            server.terminate()
    row = [f"{times['generate'] / times['served']:.2f}", ", ".join(f"{size:.0f}" for size in sizes)]
    header = ["throughput ÷ generate's", "the server's MB after each wave"]
    print_table(f"{CLIENTS} streaming clients of {model}", engine.target.device, header, [row])


if __name__ == "__main__":
    main()
