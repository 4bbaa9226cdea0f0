import shutil

import pytest
from PIL import Image

from specloop import SpecloopError
from tests.reporting.folders import write_run

pytest.importorskip("playwright")

from experiments.readme_picture import BROWSERS, remake

README = "Use `make run`.\n\n| `make run`: old | 9× |\n| another | 2× |\n"
RUN = {
    "environment": {"target": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "metrics": {"speedup": 1.333},
    "intervals": {"speedup": [1.2, 1.468]},
}
needs_chromium = pytest.mark.skipif(not any(map(shutil.which, BROWSERS)), reason="needs Chromium on PATH")


@pytest.fixture
def root(tmp_path):
    (tmp_path / "docs/figures").mkdir(parents=True)
    (tmp_path / "README.md").write_text(README)
    return tmp_path


@needs_chromium
@pytest.mark.slow
def test_one_run_gives_the_picture_and_the_row(root):
    remake(write_run(root / "run", **RUN), root)
    row = "| `make run`: n-gram drafts ÷ plain decoding, on the 135M | 1.33× (1.20 to 1.47) |"
    assert (root / "README.md").read_text() == README.replace("| `make run`: old | 9× |", row)
    picture = Image.open(root / "docs/figures/report.png")
    assert picture.width == pytest.approx(1440, abs=1) and 600 < picture.height < 1600


@needs_chromium
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"environment": {"target": "tiny"}}, "SmolLM2-135M"),
        ({"fidelity": "lossy"}, "lossless"),
        ({"intervals": {}}, "no speed-up with an interval"),
        pytest.param({"config": {"data": {"path": "/data/mine.txt"}}}, "/data/mine.txt", marks=pytest.mark.slow),
    ],
)
def test_a_run_that_does_not_fit_changes_nothing(root, change, message):
    with pytest.raises(SpecloopError, match=message):
        remake(write_run(root / "run", **RUN | change), root)
    assert (root / "README.md").read_text() == README and not any((root / "docs/figures").iterdir())


def test_without_chromium(root, monkeypatch):
    monkeypatch.setenv("PATH", str(root))
    with pytest.raises(SpecloopError, match=r"needs chromium .* on PATH"):
        remake(None, root)
