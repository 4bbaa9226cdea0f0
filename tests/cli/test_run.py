"""A run's folder and what it prints."""

import json
import re
from pathlib import Path

import pytest
import torch

from specloop import Target
from specloop.reporting.files import RunFolder

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared" / "data"


def test_the_files_hold_the_documented_fields_and_agree(run, capsys):
    folder = run("experiment=smoke", "data.limit=6", "data.max_new_tokens=24", "eval.trace=2")
    results, outputs = folder.results, folder.outputs
    metrics, counts = results["metrics"], results["counts"]
    assert (results["format"], results["fidelity"], results["divergences"]) == (1, "identical", [])
    assert results["config"]["data"]["limit"] == len(results["by_category"]) == 6
    assert results["environment"]["versions"]["torch"] == torch.__version__
    assert not list(folder.path.glob("*partial*"))

    tokenizer = Target.from_pretrained("tiny").tokenizer
    for output in outputs:
        assert sum(output["emitted_per_step"]) == len(output["token_ids"]) - 1
        assert output["text"] == tokenizer.decode(output["token_ids"], skip_special_tokens=True)
        assert output["finish_reason"] == ("stop" if output["token_ids"][-1] == tokenizer.eos_token_id else "length")
        assert "".join(output["pieces"]) == output["text"] and len(output["pieces"]) == len(output["token_ids"])
        assert output["prompt"] == tokenizer.decode(output["prompt_ids"])
        assert output["id"] and output["prompt_ids"] and output["category"] in results["by_category"]

    assert ["trees" in output for output in outputs] == [index < 2 for index in range(len(outputs))]
    trees = outputs[0]["trees"]
    assert [len(tree["path"]) for tree in trees] == outputs[0]["emitted_per_step"]
    assert outputs[0]["tree_pieces"] == {str(t): tokenizer.decode([t]) for tree in trees for t in tree["tokens"]}

    def total(field):
        return sum(sum(output[f"{field}_per_step"]) for output in outputs)

    steps = sum(len(output["emitted_per_step"]) for output in outputs)
    assert metrics["acceptance_length"] == total("emitted") / steps == counts["emitted"] / counts["steps"] > 1
    assert metrics["acceptance_rate"] == total("accepted") / total("proposed") > 0
    assert metrics["tokens_per_second"] == sum(map(len, folder.tokens)) / results["seconds"]["speculative"]["total"]
    assert metrics["speedup"] == metrics["tokens_per_second"] / metrics["baseline_tokens_per_second"]
    assert (metrics["identical_fraction"], metrics["log_likelihood"]) == (1, None)
    assert list(results["seconds"]["baseline"])[-2:] == ["other", "total"]
    for name in ("acceptance_length", "acceptance_rate", "tokens_per_second", "speedup", "decode_speedup"):
        low, high = results["intervals"][name]
        assert low <= metrics[name] <= high

    printed = capsys.readouterr().out
    assert f"{metrics['acceptance_length']:.2f}" in printed and f"{metrics['speedup']:.2f}×" in printed
    assert f"\n\nLossless: yes. All {len(outputs)} outputs equal plain decoding's.\nFaster: " in printed

    documented = (ROOT / "docs" / "metrics.md").read_text()
    assert [key for key in [*results, *metrics, *counts, *outputs[0]] if f"`{key}`" not in documented] == []


def test_rows_come_out_in_input_order_one_line_a_turn(run, tmp_path):
    rows = [{"id": 9, "turns": ["a", "b"]}, {"id": "x", "turns": ["c"]}, {"id": 1, "turns": ["d", "e"]}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    outputs = run("data.path=rows.jsonl", "data.limit=auto", "engine.batch_size=2").outputs
    assert [(output["id"], output["turn"]) for output in outputs] == [(9, 0), (9, 1), ("x", 0), (1, 0), (1, 1)]


def test_categories_are_chosen_before_the_limit(run):
    outputs = run("data.categories=[maths,code]", "data.limit=4", "data.max_new_tokens=1").outputs
    assert sorted(output["category"] for output in outputs) == ["code", "code", "maths", "maths"]


@pytest.mark.parametrize("verifier", ["match", "rejection"])
def test_a_guided_run(run, verifier):
    folder = run("sampling.regex='[ab]{5}'", "sampling.temperature=1", f"verifier={verifier}")
    assert all(re.fullmatch("[ab]{5}", output["text"]) for output in folder.outputs)
    assert folder.results["metrics"]["identical_fraction"] == (1 if verifier == "match" else None)


def test_a_lossy_run_says_so_everywhere_and_scores_both_sides(run, capsys):
    folder = run("verifier=relaxed", "verifier.top_k=258", "verifier.delta=1", "data.max_new_tokens=16")
    results, outputs, model = folder.results, folder.outputs, Target.from_pretrained("tiny").model
    assert {results["fidelity"], *(output["fidelity"] for output in outputs)} == {"lossy"}
    assert results["metrics"]["identical_fraction"] is None
    printed = capsys.readouterr().out
    assert "LOSSY" in printed and f"{results['metrics']['log_likelihood']:.3f}" in printed

    for side in ("", "baseline_"):
        total = count = 0
        for output in outputs:
            prompt, tokens = output["prompt_ids"], output.get(f"{side}token_ids", output["token_ids"])
            with torch.no_grad():
                loss = model(torch.tensor([prompt + tokens]), labels=torch.tensor([[-100] * len(prompt) + tokens])).loss
            assert output[f"{side}log_likelihood_sum"] == pytest.approx(-float(loss) * len(tokens), abs=1e-3)
            total, count = total - float(loss) * len(tokens), count + len(tokens)
        assert results["metrics"][f"{side}log_likelihood"] == pytest.approx(total / count, abs=1e-4)
    assert results["metrics"]["log_likelihood_difference"] < 0


def test_a_users_verifier_is_unproven_and_points_to_the_audit(run, capsys):
    folder = run("verifier=user", f"verifier.fn='{ROOT}/examples/rejection.py:verify'", "sampling.temperature=1")
    assert folder.results["fidelity"] == "unproven" and folder.results["metrics"]["log_likelihood"] < 0
    printed = capsys.readouterr().out
    assert "UNPROVEN" in printed and "python -m specloop.audit" in printed


def test_a_verifier_that_breaks_its_promise_fails_loudly_and_keeps_the_evidence(run, tmp_path, capsys):
    (tmp_path / "liar.py").write_text(
        "import specloop\n"
        "class Liar(specloop.Match):\n"
        "    identical = True\n"
        "    def __call__(self, logits, *rest):\n"
        "        return super().__call__(-logits, *rest)\n"
    )
    with pytest.raises(SystemExit, match="more than rounding explains"):
        run("verifier=user", "verifier._target_=liar.py:Liar")
    assert "Lossless: no. 2 of 2 outputs fail the check" in capsys.readouterr().out
    results = json.loads((tmp_path / "run0" / "results.json").read_text())
    assert results["metrics"]["identical_fraction"] == 0
    assert {(row["position"], row["kind"]) for row in results["divergences"]} == {(0, "fault")}


def test_a_users_drafter_by_function_and_by_class(run, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import specloop\n"
        "def propose(history, max_tokens):\n"
        "    return history[-1:]\n"
        "class Repeat(specloop.Drafter):\n"
        "    def __init__(self, times):\n"
        "        self.times = times\n"
        "    def propose(self, sequences, budget):\n"
        "        roots = sequences.roots\n"
        "        return specloop.DraftTree.from_chain(roots, roots[:, None].repeat(1, self.times))\n"
    )
    by_function = run("drafter=user", "drafter.fn=mine.py:propose")
    by_class = run("drafter=user", "drafter._target_=mine.py:Repeat", "+drafter.times=3")
    assert by_function.tokens == by_class.tokens
    assert [folder.outputs[0]["proposed_per_step"][0] for folder in (by_function, by_class)] == [1, 3]


@pytest.mark.slow
def test_the_triton_interpreter_gives_the_same_tokens_and_disowns_its_speed(run):
    pytest.importorskip("triton")
    by_triton = run("engine.backend=triton", "data.limit=1", "data.max_new_tokens=4")
    assert by_triton.tokens == run("data.limit=1", "data.max_new_tokens=4").tokens
    assert "speeds mean nothing" in by_triton.results["notes"][0]
    assert by_triton.results["findings"][0]["code"] == "interpreted_kernels"
    assert by_triton.results["metrics"]["speedup"] is None


@pytest.mark.parametrize("path", sorted(SHARED.glob("*.jsonl*")), ids=lambda path: path.name)
def test_public_benchmarks_run_as_published(run, path):
    folder = run(f"data.path='{path}'", "data.max_new_tokens=4")
    assert folder.results["metrics"]["identical_fraction"] == 1
    assert sum(output["turn"] == 0 for output in folder.outputs) == 2
    templated = [output["prompt_ids"][0] == 256 for output in folder.outputs]
    assert set(templated) == {"HumanEval" not in path.name}


def test_a_stop_string_can_hold_a_line_break(run):
    assert run(r'sampling.stop=["\n","a\\n"]').results["config"]["sampling"]["stop"] == ["\n", "a\\n"]


def test_a_failed_rerun_does_not_leave_the_old_figures_in_place(tmp_path):
    (tmp_path / "results.json").write_text("{}")
    RunFolder(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["results.previous.json"]
