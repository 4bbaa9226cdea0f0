"""The notebooks run from top to bottom at their small size, and compute what their prose says."""

import ast
import os
import re
from importlib import import_module
from pathlib import Path

import nbformat
import pytest
from IPython.core.inputtransformer2 import TransformerManager
from jupyter_client import KernelManager
from nbclient import NotebookClient

import specloop
import specloop_kernels

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))

# Each runs as one more cell of its notebook.
CHECKS = {
    "1_first_look": """
assert same == [True, True] and max(outputs[0].emitted_per_step + outputs[1].emitted_per_step) > 1
measured = specloop.load_results("runs/first_look").iloc[0]
assert measured["identical_fraction"] == 1 and measured["speedup"] > 0
lengths = runs.set_index("tree.depth")["acceptance_length"]
assert list(lengths.index) == [1, 2, 4, 8] and lengths[1] < lengths[4] == measured["acceptance_length"]
""",
    "2_write_a_drafter": """
assert continuations([1, 2, 3, 9, 2, 4, 1, 2], 2) == [[3, 9], [4, 1]]
lengths = runs[runs["tree.depth"] == 4].set_index("method")["acceptance_length"]
assert 1 < lengths["longest_match"] < lengths["three_matches"] == live.results["metrics"]["acceptance_length"]
assert live.results["metrics"]["identical_fraction"] == 1 and best.trees
assert len(axes.lines) == 4
""",
    "3_audit_a_verifier": """
assert audit and audits["leniency 1.0"] and audits["block verification"] and not audits["leniency 2.0"]
assert table["acceptance_length"].idxmax() == "leniency 2.0"
""",
    "4_train_eagle3": """
assert history["loss"].iloc[-1] < history["loss"].iloc[0] and os.path.isdir("runs/eagle3_tiny/drafter")
assert 1 < table["acceptance length"]["Eagle3, chain of 4"] < table["acceptance length"]["Eagle3, tree of 16 nodes"]
assert len(output.trees) == len(output.emitted_per_step) and len(output.trees[0]["tokens"]) == 8
""",
    "5_triton_kernel": """
assert (by_kernel.token_ids, by_kernel.trees) == (by_reference.token_ids, by_reference.trees)
assert sum(by_reference.accepted_per_step)
assert all(audits) and count.max() > 2
assert abs(audits[0].acceptance_length - audits[1].acceptance_length) < 5 * audits[0].acceptance_error
""",
    "6_idea_to_paper": """
assert len(steps) and "Lossless" in Path("runs/table/comparison.tex").read_text()
assert specloop.load_results("runs/paper")["final_number_difference"].count() == 3
""",
    "7_will_it_pay_on_a_gpu": """
assert {each.device for each in ours} == {"h100_sxm", "b200_sxm"} and all(e.predicted_speedup is None for e in ours)
assert (table["n-gram, chain of 4"] < table["Folding, chain of 4"]).all() and (table > 1).all(axis=None)
assert table["Eagle3, tree of 60"]["h100_sxm", 32] > 2 * table["Eagle3, tree of 60"]["h100_sxm", 1]
assert all((each.predicted_speedup > 1) == (each.break_even_acceptance_length < 2.5) for each in aimed)
assert followed.predicted_speedup is None and followed.new_tokens <= 24
""",
}


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One for all, since importing torch and transformers costs more than any notebook."""
    folder = tmp_path_factory.mktemp("notebooks")
    settings = dict(
        SPECLOOP_NOTEBOOKS="small",
        HF_HUB_OFFLINE="1",
        OMP_NUM_THREADS="1",
        PYTHONPATH=os.pathsep.join([str(ROOT), str(ROOT / "kernels")]),
        XDG_CACHE_HOME=str(folder / "cache"),
        IPYTHONDIR=str(folder / "ipython"),
    )
    manager = KernelManager(connection_file=str(folder / "kernel.json"))
    manager.client_class = "jupyter_client.asynchronous.AsyncKernelClient"
    manager.start_kernel(cwd=folder, env=os.environ | settings)
    yield manager
    manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.sample(2)
def test_it_runs(path, kernel):
    if "triton" in path.stem:
        pytest.importorskip("triton")
    if "gpu" in path.stem:
        pytest.importorskip("aiconfigurator_core")
    notebook = nbformat.read(path, as_version=4)
    forget, check = map(nbformat.v4.new_code_cell, ("%reset -f", CHECKS[path.stem]))
    notebook.cells = [forget, *notebook.cells, check]
    client = NotebookClient(notebook, km=kernel, timeout=600)
    try:
        client.execute()
    finally:
        if client.kc is not None:
            client.kc.stop_channels()

    for cell in notebook.cells:
        if re.search(r"^(show|specloop\.Report)\(.*\Z", cell.source, re.MULTILINE):
            assert cell.outputs[-1].data["text/html"].startswith("<iframe")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_is_stored_clean_with_public_names_and_live_links(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    public = {"specloop": specloop.__all__, "specloop_kernels": specloop_kernels.__all__}
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            assert all((path.parent / link).exists() for link in re.findall(r"\]\(([\w./]+)", cell.source))
            continue
        assert not cell.outputs and cell.execution_count is None
        for node in ast.walk(ast.parse(TransformerManager().transform_cell(cell.source))):
            if isinstance(node, ast.Attribute):
                assert node.attr in public.get(getattr(node.value, "id", None), [node.attr])
                assert not re.match(r"_[a-z]", node.attr)
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("specloop"):
                assert {name.name for name in node.names} <= set(import_module(node.module).__all__)
