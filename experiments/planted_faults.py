"""Plants small faults in a copy of the last commit, one at a time, and names the test that catches each.

    python -m experiments.planted_faults [--stale] [WORD ...]

Words choose the faults whose file or description holds one. It exits with 1 unless every fault is caught.
A fault replaces a piece of source text, so a refactor can make its entry stale. `--stale` only lists such entries.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import cache_from_source
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

ROOT = Path(__file__).parents[1]
CPU_SECONDS = 60  # after which the tests count as hung

# (a source file, pytest's arguments within tests/) -> (the fault, the sound text, the faulty text)
KERNEL_FAULTS = {
    ("attention/tree_triton.py", "kernels/test_attention.py -k triton"): [
        ("a node's NaN reaches its siblings", "tl.where(finite, node_value, tl.zeros_like(node_value))", "node_value"),
        ("the window is one too wide", "position - (WINDOW - 1)", "position - WINDOW"),
        ("every split counts the sink", "sinks, head, split == 0", "sinks, head, split >= 0"),
        ("a node's position is its index", "(start + node_depth)[None, :]", "(start + node)[None, :]"),
        ("nodes past 64 use the first mask word", "tl.cdiv(nodes, 64) + first_node // 64", "tl.cdiv(nodes, 64)"),
    ],
    ("attention/tree_triton.py", "kernels/test_attention_splits.py"): [
        ("idle requests take programs", "tl.where(live, work, 0)", "work"),
        ("two requests share a part", "2 * (program - split - request)", "program - split - request"),
        ("the merge does not rescale", "summed * kept[:, None] + tl.sum(", "summed + tl.sum("),
    ],
    ("attention/prefill.py", "kernels/test_attention.py -k 'triton and prefill'"): [
        ("prefill's diagonal goes unmasked", "(lowest - begin) // TEXT * TEXT", "tl.cdiv(lowest - begin, TEXT) * TEXT"),
        ("two chunks share a tile", ".to(tl.int32) + request", ".to(tl.int32)"),
    ],
    ("attention/tree.py", "kernels/test_attention.py -k torch"): [
        ("causal hides a node from itself", "seen &= key_at <= query_at", "seen &= key_at < query_at"),
    ],
    ("attention/compact.py", "kernels/test_compact.py"): [
        ("Triton skips a move of one place", "(node > k) &", "(node > k + 1) &"),
        ("the twin leaves the last node behind", ".minimum(count - 1)", ".minimum(count - 2)"),
    ],
    ("verification/walk.py", "kernels/test_walk.py"): [
        ("Triton accepts an empty slot", "right = (token >= 0) & ((node", "right = ((node"),
        ("the twin accepts below a rejection", "(visible & wrong[:, None]).any(2)", "wrong"),
    ],
    ("sampling/choose.py", "kernels/test_choose.py"): [
        ("a tie goes to the later slice", "tl.where(top > best,", "tl.where(top >= best,"),
        ("the twin drops the token at the threshold", "(logits < thresholds[", "(logits <= thresholds["),
    ],
    ("verification/search_triton.py", "kernels/test_rejection.py -k triton"): [
        ("a sibling's q is not renormalised", "if _any(spent >= 0):", "if _any(spent >= vocab):"),
        ("the residual reuses the target's noise", "key[2], _RESIDUAL_NOISE, first", "0, 0, first"),
    ],
    ("verification/search_torch.py", "kernels/test_rejection.py -k torch"): [
        ("the accept test is not strict", "(uniforms < weights)", "(uniforms <= weights)"),
        ("an empty residual is divided by", "judged & (mass > 0), r)", "judged, r)"),
    ],
    ("sampling/truncation_split.py", "kernels/test_truncation.py"): [
        ("Triton's min-p ignores the temperature", "best + temperature * tl.log(", "best + tl.log("),
    ],
    ("sampling/penalties.py", "kernels/test_penalties.py"): [
        ("Triton takes the first new token for prompt", "(position >= tl.load(prompt", "(position > tl.load(prompt"),
    ],
    ("drafting/ngram.py", "kernels/test_ngram.py"): [
        ("the twin lets a suffix match itself", "& (start < lengths)", "& (start <= lengths)"),
    ],
    ("bookkeeping/text.py", "core/test_commit.py"): [
        ("the twin's commit passes the limit", "columns + 1 >= limits", "columns >= limits"),
        ("the twin's commit knows one EOS", "== eos_ids).any(-1)", "== eos_ids[:1]).any(-1)"),
        ("the twin's commit counts idle steps", "steps += count > 0", "steps += 1"),
        ("Triton commits a failure", "k + (token != -1).to(tl.int32)", "k + 1"),
    ],
    ("bookkeeping/ring.py", "kernels/test_bookkeeping.py -k path"): [
        ("the twin keeps the first nodes, not the path", "features[rows, path]", "features[:, : path.shape[1]]"),
    ],
    ("bookkeeping/step_result.py", "kernels/test_bookkeeping.py -k step_result"): [
        ("the twin counts empty slots as proposed", "(tokens[:, 1:] != -1)", "(tokens[:, 1:] != -2)"),
    ],
    ("drafting/levels.py", "kernels/test_bookkeeping.py -k top_tokens"): [
        ("Triton adds the slices' masses unscaled", "masses * tl.exp(heads - top)", "masses"),
    ],
    ("native/text.c", "core/test_commit.py kernels/test_bookkeeping.py -k 'native or test_c_'"): [
        ("C commits past an EOS", "k < count[b] && !ended", "k < count[b]"),
        ("C lets an equal n-gram match displace the preferred", "size <= sizes[rank]", "size < sizes[rank]"),
    ],
    ("native/trees.c", "kernels/test_bookkeeping.py -k native"): [
        ("C passes a token just past the vocabulary", "token >= vocab", "token > vocab"),
        ("C expands a hopeless node", "rivals >= nodes", "rivals > nodes"),
    ],
    ("native/choices.c", "kernels/test_bookkeeping.py -k 'native or test_c_'"): [
        ("C skips tokens that could win", "27 * scale", "5 * scale"),
        ("C gives a tie to the later token", "best[rank - 1] < x[at]", "best[rank - 1] <= x[at]"),
    ],
}
LIBRARY_FAULTS = {
    ("core/sequences.py", "verifiers/test_built_in.py -k batch_does_not_matter"): [
        ("a slot keeps its last request's step count", "self.steps.index_fill_(0, index, 0)", "pass"),
    ],
    ("engine/launcher.py", "engine/test_graph_keys.py"): [
        ("the graph key lacks the penalties", "layout.traits, Block", "layout.traits[:4], Block"),
        ("the graph key lacks top-p", "layout.traits, Block", "layout.traits._replace(top_p=False), Block"),
    ],
    ("engine/launcher.py", "engine/test_graphs.py engine/test_graph_keys.py -k 'gets_a or get_a'"): [
        ("the graph key lacks the shape", "repr(layout.shape),", "layout.shape is None,"),
        ("the graph key lacks the context", ", Block.context_for(sequences, 0))", ")"),
        ("the graph key lacks the rows", "layout.rows, layout.size, layout.traits", "layout.size, layout.traits"),
    ],
    ("target/kv_cache.py", "pitfalls/test_decoding.py engine/test_decoding.py -k 'behind or sibling or nan'"): [
        ("a tree of two nodes or three is not compacted", "if nodes > 1:", "if nodes > 3:"),
        ("a failed request's NaN stays", "self.store.narrow(2, start, size).zero_()", "self.store[:, :, start] = 0"),
    ],
    ("target/kv_cache.py", "target/test_state.py"): [
        ("a row that moves loses its text", ".copy_(held.clone() if overlaps else held)", ""),
        ("holes that are apart are joined", "if self._holes[-1][1] == start else", "if stop else"),
    ],
    ("target/attention.py", "engine/test_failed_rows.py -k rejected_node"): [
        ("a rejected node's NaN reaches the root", "return new.where(finite, 0),", "return new,"),
    ],
    ("engine/step.py", "engine/test_requests.py engine/test_row_budgets.py"): [
        ("a later pass keeps the first rows' paths", "batch.backend, start)", "batch.backend, 0)"),
        ("a pass takes one row too many", "row < spans[-1][0] + most", "row <= spans[-1][0] + most"),
        (
            "a row's budget is not enforced",
            "check_draft(tree, roots, starts, granted,",
            "check_draft(tree, roots, starts, replace(asked, nodes=None),",
        ),
    ],
    ("target/flat_block.py", "pitfalls/test_decoding.py -k behind"): [
        ("the window goes by cache entry", "starts + depths.gather(1, node))", "entries)"),
    ],
    ("engine/scheduler.py", "engine/test_graph_keys.py engine/test_scheduling.py -k 'not any_schedule'"): [
        ("the context forgets the step in flight", "state.in_flight * most", "state.in_flight"),
        ("a surplus step is recorded", "step.decoding.items() if not state.finished", "step.decoding.items()"),
        ("mixed steps count as decoding", "0 if step.has_prefill else emitted", "emitted"),
    ],
    ("engine/launcher.py", "drafters/test_catching_up.py -k eagle3"): [
        ("a full backlog is not read", " or self._missed == stepper.drafter.backlog", ""),
    ],
    ("drafters/caching/backlog.py", "drafters/test_catching_up.py -k eagle3"): [
        (
            "the backlog is one short",
            "self.size = self.step + BACKLOG_STEPS",
            "self.size = self.step + BACKLOG_STEPS - 1",
        ),
    ],
    ("drafters/caching/cache.py", "drafters/test_catching_up.py -k draft_model"): [
        ("a draft model catches up by one chunk", "min(unread, sequences.longest)", "1"),
    ],
    ("engine/request.py", "engine/test_decoding.py -k 'eos or Stop'"): [
        ("drafts past the end count as accepted", "append(min(result.accepted, emitted))", "append(result.accepted)"),
    ],
    ("evaluation/metrics.py", "evaluation/test_metrics.py pitfalls/test_figures.py"): [
        ("equal failures count as identical", ' and turn.output.finish_reason != "error"', ""),
        ("the length counts the prompt's token", "ratio(counts.emitted,", "ratio(counts.new_tokens,"),
        ("the interval is another rate's", "(c.accepted, c.proposed)", "(c.accepted, c.emitted)"),
        ("the mean batch size counts tokens", "ratio(counts.steps, batch_steps)", "ratio(counts.emitted, batch_steps)"),
        ("the speedup's interval is inverted", 'units(whole, "", "baseline_")', 'units(whole, "baseline_", "")'),
    ],
}
FAULTS = [
    (f"{package}/{file}", tests, *fault)
    for package, table in [("kernels/specloop_kernels", KERNEL_FAULTS), ("specloop", LIBRARY_FAULTS)]
    for (file, tests), faults in table.items()
    for fault in faults
]


def run_tests(tree: Path, arguments: Sequence[str]) -> tuple[int | None, str]:
    """pytest's exit status and the test that failed. A fork imports the copy afresh, but not torch."""
    failure = tree / "failure.txt"
    failure.write_text("")

    class Witness:
        def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
            if report.failed:
                failure.write_text(report.nodeid)

    def child() -> None:
        os.chdir(tree / "tests")
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        sys.exit(pytest.main(["-x", "--tb=no", "--assert=plain", "-m", "not slow", *arguments], plugins=[Witness()]))

    process = get_context("fork").Process(target=child)
    process.start()
    process.join()
    return process.exitcode, failure.read_text().removeprefix("tests/")


def staleness(path: Path, sound: str) -> str | None:
    """Why a fault cannot be planted in this file, or None if it can."""
    if not path.exists():
        return "STALE: its file is gone"
    count = path.read_text().count(sound)
    return None if count == 1 else f"STALE: its text occurs {count} times"


def try_fault(tree: Path, file: str, tests: str, sound: str, faulty: str) -> tuple[str, str]:
    """The outcome, and the test that caught it."""
    path = tree / file
    if stale := staleness(path, sound):
        return stale, ""
    source = path.read_text()
    compiled = Path(cache_from_source(str(path)))
    try:
        path.write_text(source.replace(sound, faulty))
        compiled.unlink(missing_ok=True)  # Python would miss an edit of equal length within a second
        status, test = run_tests(tree, shlex.split(tests))
    finally:
        path.write_text(source)
        compiled.unlink(missing_ok=True)
    if test:
        return "caught", test
    return "MISSED" if status == 0 else f"NO RESULT: exit status {status}", ""


def list_stale(faults: Sequence[tuple[str, ...]]) -> int:
    """Print the entries that no longer fit the working tree, and return the exit status."""
    count = 0
    for file, _, description, sound, _ in faults:
        if stale := staleness(ROOT / file, sound):
            print(f"{file}: {description}: {stale}")
            count += 1
    print(f"{count} of {len(faults)} entries are stale.")
    return int(count > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--stale", action="store_true")
    arguments = parser.parse_args()
    words = arguments.words or [""]
    chosen = [fault for fault in FAULTS if any(word in f"{fault[0]} {fault[2]}" for word in words)]
    if not chosen:
        parser.error(f"no fault's file or description holds any of {words}")
    if arguments.stale:
        return list_stale(chosen)
    for library in ("scipy.stats", "transformers.models.llama.modeling_llama"):
        import_module(library)
    with TemporaryDirectory() as folder:
        tree, catchers = Path(folder), []
        archive = subprocess.check_output(["git", "archive", "HEAD"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        print("| file | fault | outcome | test |\n| --- | --- | --- | --- |", flush=True)
        for file, tests, description, sound, faulty in chosen:
            outcome, test = try_fault(tree, file, tests, sound, faulty)
            catchers += [test] if test else []
            print(f"| {file} | {description} | {outcome} | {test} |", flush=True)
        status, test = run_tests(tree, sorted(set(catchers))) if catchers else (0, "")
    if status:
        print(f"\nThe table proves nothing: without any fault, {test or 'pytest'} fails too.")
        return 1
    print(f"\n{len(catchers)} of {len(chosen)} faults were caught, by tests that pass without them.")
    return int(len(catchers) < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
