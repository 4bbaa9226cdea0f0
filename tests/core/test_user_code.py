"""A user's file gets its own helper modules, and its digest changes exactly when its code may have."""

import functools
import importlib
import pickle
import shutil
import sys
from pathlib import Path

import pytest

from specloop import NGram
from specloop.core.code_identity import code_digest
from specloop.core.user_code import isolated_imports, load_function

# How a file reaches the value in its helper, and the files that hold it.
LAYOUTS = {
    "module": ("import helper\ndef f(): return helper.VALUE", {"helper.py": "VALUE = {}"}),
    "name": ("from helper import VALUE\ndef f(): return VALUE", {"helper.py": "VALUE = {}"}),
    "lazy": ("def f():\n import helper\n return helper.VALUE", {"helper.py": "VALUE = {}"}),
    "lazy in the helper": (
        "from helper import get\ndef f(): return get()",
        {"helper.py": "def get():\n from deeper import VALUE\n return VALUE", "deeper.py": "VALUE = {}"},
    ),
    "package": (
        "import helper\ndef f(): return helper.get()",
        {
            "helper/__init__.py": "def get():\n from . import inner\n return inner.VALUE",
            "helper/inner.py": "VALUE = {}",
        },
    ),
    "namespace package": (
        "def f():\n from helper import inner\n return inner.VALUE",
        {"helper/inner.py": "VALUE = {}"},
    ),
    "import_module": (
        "import importlib\nhelper = importlib.import_module('hel' + 'per')\ndef f(): return helper.VALUE",
        {"helper.py": "VALUE = {}"},
    ),
}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # as `python -m` does
    with isolated_imports(Path.cwd()):
        yield


def write(folder, layout, value):
    main, helpers = LAYOUTS[layout]
    for name, text in {"main.py": main, **helpers}.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text.format(value))
    return f"{folder}/main.py:f"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_files_each_get_their_own_helper(layout):
    write(".", layout, 0)
    first, second = (load_function("fn", write(f"v{value}", layout, value)) for value in (1, 2))
    assert [first(), second(), first(), second()] == [1, 2, 1, 2]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_edited_helper_is_run_and_changes_the_digest_and_a_move_does_not(layout):
    before = load_function("fn", write("v1", layout, 1))
    digest = code_digest(before)
    assert before() == 1 and code_digest(before) == digest is not None
    shutil.copytree("v1", "moved")
    assert code_digest(load_function("fn", "moved/main.py:f")) == digest
    after = load_function("fn", write("v1", layout, 2))
    assert code_digest(after) not in (digest, None) and after() == 2


def test_the_programs_own_module_and_the_libraries_stay():
    write(".", "module", 0)
    own = importlib.import_module("helper")
    own.VALUE = 7
    assert [load_function("fn", name)() for name in (write("v1", "lazy", 1), "main.py:f")] == [1, 7]
    assert sys.modules["helper"] is own
    Path("v1/colorsys.py").write_text("raise SystemExit")
    Path("v1/main.py").write_text("def f():\n import colorsys\n return colorsys.ONE_THIRD")
    assert load_function("fn", "v1/main.py:f")() == 1 / 3


def test_a_helpers_objects_can_be_pickled_by_its_plain_name():
    for value in (1, 2):
        write(f"v{value}", "module", f"0\nclass Index:\n size = {value}")
        Path(f"v{value}/main.py").write_text("import pickle\ndef f(data): return pickle.loads(data)")
    first, second = (load_function("fn", f"v{value}/main.py:f") for value in (1, 2))
    stored = b"chelper\nIndex\n)R."
    assert [load(stored).size for load in (first, second, first)] == [1, 2, 1]
    assert b"helper" in pickle.dumps(second(stored))


@pytest.mark.parametrize("name", ["v1/main.py:f", "v1.main:f"])
@pytest.mark.parametrize("place", [".", "v1/lib"])
def test_a_helpers_state_lasts_for_one_job(name, place):
    Path("v1/lib").mkdir(parents=True)
    Path(place, "helper.py").write_text("calls = []")
    Path("v1/main.py").write_text(
        "import os, sys\nsys.path.insert(0, os.path.dirname(__file__) + '/lib')\n"
        "from helper import calls\ndef f():\n calls.append(0)\n return len(calls)"
    )
    for _ in range(2):
        with isolated_imports(Path.cwd()):
            assert [load_function("fn", name)() for _ in range(2)] == [1, 2]


NOTEBOOK = """
import dataclasses, functools, torch
SCALE, table, unused = 2, {"a": [1]}, 0
bias = torch.ones(2, dtype=torch.bfloat16)
@functools.cache
def inner(): return SCALE * 3
@torch.no_grad()
def outer(x, shift=4): return [inner() + table["a"][0] + bias + shift for _ in x]
@dataclasses.dataclass
class Base:
    power: int = 5
    seen: list = dataclasses.field(default_factory=list)
    @property
    def weight(self): return outer([0]) * 6
class Mine(Base):
    def loss(self):
        import helper
        return super().weight
"""


def in_notebook(text):
    exec(text, cells := {"__name__": "__main__"})
    return cells["Mine"]()


@pytest.mark.parametrize("edit", ["= 2,", "[1]", "ones(2", "* 3", "=4", "= 5", "* 6"])
def test_a_notebooks_digest_follows_what_the_object_reaches(edit):
    edited = NOTEBOOK.replace(edit, "".join("9" if character.isdigit() else character for character in edit))
    assert code_digest(in_notebook(edited)) not in (code_digest(in_notebook(NOTEBOOK)), None)


def test_a_notebooks_digest_ignores_the_rest_and_knows_its_limits():
    digest = code_digest(in_notebook(NOTEBOOK))
    assert code_digest(in_notebook(f"\n\n{NOTEBOOK}\nunused = open")) == digest
    assert code_digest(in_notebook(f"{NOTEBOOK}\ntable = iter([])")) is None
    write(".", "module", 1)
    assert code_digest(in_notebook(NOTEBOOK)) != digest


def test_a_module_that_was_edited_but_not_reloaded_is_neither_version():
    write(".", "module", 1)
    stale = load_function("fn", "main:f")
    old = code_digest(stale)
    write(".", "module", 22)
    mixed = code_digest(stale)
    importlib.reload(sys.modules["helper"])
    assert len({old, mixed, code_digest(stale)}) == 3


def test_closures_partials_and_built_in_parts():
    def scaled(scale):
        return lambda x: x * scale

    digests = [code_digest(each) for scale in (1, 2, 1) for each in (scaled(scale), functools.partial(pow, scale))]
    assert len(set(digests)) == 4 and digests[:2] == digests[4:]
    assert code_digest(NGram()) == code_digest(NGram(max_ngram=5)) is not None
