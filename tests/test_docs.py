"""The manual's Python examples run, on the tiny target, its links lead somewhere, and it keeps up with the code."""

import ast
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from docs import make_api
from tests.parallel.commands import LOOPBACK

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]

ENGINE = """
import specloop, torch
target = specloop.Target.from_pretrained("tiny")
engine, prompts = specloop.Engine(target, drafter=specloop.NGram()), ["one, two, one,"]
"""
RUNS = f"""
import shutil
for name in ("first", "depth/0"):
    shutil.copytree({str(ROOT / "tests/evaluation/fixtures/format_1")!r}, "runs/" + name)
"""
HEAD = """
head = specloop.Eagle3(load_format="dummy")
specloop.Engine(target, drafter=head)
head.save("runs/first/drafter")
"""
# What a page's prose takes as given, and what it says of the outcome.
GIVEN = {
    "audit.md": "from examples.rejection import verify",
    "checkpoints.md": ENGINE + HEAD,
    "comparing.md": RUNS.replace("depth/0", "sweep/0"),
    "guided.md": "import specloop, types; budget = types.SimpleNamespace(constrain=None)",
    "reports.md": ENGINE + RUNS,
    "targets.md": ENGINE + "model, tokenizer = target.model, target.tokenizer",
    "verifiers.md": "import triton, triton.language as tl",
}
OUTCOME = {
    "audit.md": "report.verdict == 'lossless'",
    "checkpoints.md": "specloop.Engine(target, drafter=specloop.Eagle3(checkpoint='converted'))",
    "comparing.md": "sums['emitted'].tolist() == [14]",
    "configuration.md": "engine.tree.depth == 3",
    "data.md": "len(prompts) == 12",
    "engine.md": """(
        [len(each.token_ids) for each in outputs] == [8, 24]
        and [len(each.token_ids) for each in (short, long, *stream.outputs)] == [4, 16, 16, 16]
        and (set(output.proposed_per_step[:4]), max(output.proposed_per_step)) == ({1}, 4)
    )""",
    "guided.md": "year.text.isdigit() and len(year.text) == 4",
    "kernels.md": "(path.tolist(), emitted.tolist(), count.tolist()) == ([[0, 2, 3, -1]], [[2, 3, 7, -1]], [3])",
    "reports.md": "report.save().exists() and 'one, two' in show(outputs, engine).save('outputs.html').read_text()",
    "targets.md": "target.model is model",
    "verifiers.md": "verify.arg_names[-1] == 'V'",
}


def examples(page):
    text = re.sub(r"HuggingFaceTB/SmolLM2-\d+M-Instruct|(?<=target=)smollm2_\d+m", "tiny", page.read_text())
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page.name == "audit.md"))
        for page in PAGES
        if examples(page) and page.name not in ("api.md", "scaling.md")
    ],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    if any("triton" in code for code in examples(page)):
        pytest.importorskip("triton")
    if page.name == "planning.md":
        pytest.importorskip("aiconfigurator_core")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    program = tmp_path / "example.py"  # Triton reads a kernel's source from its file
    program.write_text("\n".join([GIVEN.get(page.name, ""), *examples(page)]))
    exec(compile(program.read_text(), program, "exec"), names := {"__name__": "example"})
    assert eval(OUTCOME[page.name], names) if page.name in OUTCOME else capsys.readouterr().out


@pytest.mark.slow
def test_the_example_for_torchrun(tmp_path):
    (tmp_path / "example.py").write_text(examples(ROOT / "docs/scaling.md")[0].replace(".text)", ".finish_reason)"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        ranks = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    command = [sys.executable, "-m", "torch.distributed.run", *ranks, "example.py"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | LOOPBACK, capture_output=True, text=True)
    assert done.stdout.split() == ["length"], done.stderr


def test_the_readme_shows_the_example_drafter():
    assert examples(ROOT / "README.md")[0] in (ROOT / "examples/successors.py").read_text()


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("notebooks/*.ipynb"))], ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert set(re.findall(r"\(docs/(?:maintainers/)?(\w+\.md)\)", table)) == {page.name for page in PAGES[1:]}


def test_the_api_reference_is_up_to_date():
    is_current = make_api.PAGE.read_text() == make_api.render()
    assert is_current, "docs/api.md no longer matches the docstrings and signatures: run `make docs`"


def test_every_public_name_and_member_has_a_docstring():
    entries = [entry for public in make_api.public_names() for entry in make_api.entries(public)]
    assert {"specloop.Engine.add_request", "specloop_kernels.verify_match"} <= {entry.name for entry in entries}
    assert [entry.name for entry in entries if not entry.docstring] == [], "write these, and then run `make docs`"


def test_the_code_tour_cites_names_that_exist():
    cited = re.findall(
        r"\[`([\w.]+)`\]\(\.\./\.\./([\w/]+\.py)\)", (ROOT / "docs/maintainers/internals.md").read_text()
    )
    assert len(cited) > 30
    for name, path in cited:
        scope = ast.parse((ROOT / path).read_text())
        for part in name.split(".") if name != Path(path).stem else ():
            scope = next((node for node in scope.body if getattr(node, "name", None) == part), None)
            assert scope is not None, f"{path} does not define {name}"


def test_the_module_map_has_the_layers_that_the_linter_enforces():
    rows = (ROOT / "docs/maintainers/internals.md").read_text().partition("## The modules")[2]
    mapped = [set(re.findall(r"\[`(\w+)`\]", row.split("|")[1])) for row in rows.splitlines() if row.startswith("| [")]
    layers = re.search(r"\nlayers =\n(.*?)\n\n", (ROOT / ".importlinter").read_text(), re.DOTALL)[1]
    assert mapped == [set(re.findall(r"\w+", layer)) for layer in layers.splitlines()]
