"""Remakes the README's picture, and the row of its table for `make run`, from one run.

python -m experiments.readme_picture [RUN_FOLDER]

Without a folder, it first makes the run that `make run` makes. It needs Chromium on PATH.
"""

import argparse
import io
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from specloop import Report, SpecloopError
from specloop.evaluation.results import Results
from specloop.reporting.stored import read_run

ROOT = Path(__file__).parents[1]
WIDTH = 880  # the narrowest window with two charts side by side, so that the text is legible at the README's 720
SCALE = 1440 / WIDTH  # two pixels for each of the README's
BROWSERS = ("chromium", "chromium-browser")
NO_NETWORK = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
ROW = re.compile(r"^\| `make run`.*$", re.MULTILINE)
ABSOLUTE_PATH = re.compile(r"(?<![\w/])~?/[\w.-]+\S*")


def table_row(results: Results) -> str:
    """Refuses a run that the row's words would misdescribe."""
    is_ngram = results.settings.get("drafter") == "NGram"
    if not is_ngram or "SmolLM2-135M" not in str(results.environment.get("target")):
        raise SpecloopError("the README's row is for `make run`, which has n-gram drafts on SmolLM2-135M")
    if results.standing != "identical":
        raise SpecloopError(f"the README's row is for a lossless run, and this run's standing is: {results.standing}")
    speedup, interval = results.metrics.get("speedup"), results.intervals.get("speedup")
    if speedup is None or interval is None:
        raise SpecloopError("the run has no speed-up with an interval; its report says why")
    figure = f"{speedup:.2f}× ({interval[0]:.2f} to {interval[1]:.2f})"
    return f"| `make run`: n-gram drafts ÷ plain decoding, on the 135M | {figure} |"


def picture_of(report: Path, chromium: str) -> Image.Image:
    """The report from its top to the end of its first two charts."""
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=NO_NETWORK)
        page = browser.new_page(offline=True, viewport={"width": WIDTH, "height": 600}, device_scale_factor=SCALE)
        page.goto(report.as_uri())
        page.add_style_tag(content=".charts ~ *, .charts figure:nth-child(n + 3) { display: none }")
        page.add_style_tag(content="main.run { padding-block: 24px }")
        shown, png = page.inner_text("main"), page.locator("main").screenshot()
        browser.close()
    if path := ABSOLUTE_PATH.search(shown):
        raise SpecloopError(f"the picture would show the path {path[0]}; use a run whose header and notes have none")
    return Image.open(io.BytesIO(png)).convert("RGB").quantize(256, Image.Quantize.MEDIANCUT)


def remake(run: Path | None, root: Path = ROOT) -> str:
    """Writes the picture and the row under `root`, and returns the row. A refusal changes neither."""
    chromium = next(filter(None, map(shutil.which, BROWSERS)), None)
    if chromium is None:
        raise SpecloopError(f"the picture needs {' or '.join(BROWSERS)} on PATH; on Debian, `apt install chromium`")
    readme = root / "README.md"
    if len(ROW.findall(readme.read_text(encoding="utf-8"))) != 1:
        raise SpecloopError(f"{readme} must have exactly one table row that starts with | `make run`")
    with tempfile.TemporaryDirectory() as scratch:
        if run is None:
            run = Path(scratch, "run")
            command = [sys.executable, "-m", "specloop.train_eval", "data.limit=null", f"hydra.run.dir={run}"]
            if subprocess.run(command, cwd=root, check=False).returncode:
                raise SpecloopError("the run failed")
        row = table_row(read_run(run).results)
        picture = picture_of(Report(run).save(Path(scratch, "report.html")), chromium)
    picture.save(root / "docs/figures/report.png", optimize=True)
    readme.write_text(ROW.sub(row, readme.read_text(encoding="utf-8")), encoding="utf-8")
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", nargs="?", type=Path, help="the folder of a finished `make run`")
    try:
        print(remake(parser.parse_args().run))
    except SpecloopError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
