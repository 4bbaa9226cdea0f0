"""The page in Chromium. Any error in its console, or any request but for the file itself, fails the test."""

import shutil

import pytest

import specloop
from specloop import DraftModel, DynamicTree, Engine, Target
from specloop.reporting import show
from tests.reporting.folders import MARKUP, row, write_gains_and_losses, write_run

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    path = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs Chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path, args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    page, problems = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url.startswith("file:") or problems.append(request.url))
    yield lambda path: (page.goto(path.as_uri()), page)[1]
    page.close()
    assert problems == []


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def test_colours_and_the_accepted_path(tmp_path, visit):
    tree = {"tokens": [0, 50, 1, 51, 2], "parents": [-1, 0, 0, 1, 2], "path": [0, 2, 4]}
    cut = {"tokens": [3, 4, 52], "parents": [-1, 0, 1], "path": [0, 1, 2]}  # a stop ends the text at token 4
    pieces = {str(token): f"t{token}" for token in (0, 1, 2, 3, 4, 50, 51, 52)}
    write_run(tmp_path, [row(0, [3, 1], accepted_per_step=[2, 1], trees=[tree, cut], tree_pieces=pieces)])
    page = visit(specloop.Report(tmp_path).save())
    assert (texts(page, "#text .draft"), texts(page, "#text .target")) == ([" w1", " w2", " w4"], [" w0", " w3"])
    assert texts(page, "#tree .node") == ["t0", "t1", "t2", "·w3", "t50", "t51"]
    assert texts(page, "#tree .refused") == ["t50", "t51"]
    page.click("#next")
    assert [texts(page, f"#tree .{kind}") for kind in ("draft", "target", "refused")] == [["t4"], [], ["t52"]]
    assert texts(page, ".current") == [" w4"] and page.is_disabled("#next")
    page.click("#text .step")
    assert page.inner_text("#outcome") == "Step 1 of 2. 2 of 3 draft tokens accepted."


def test_markup_stays_text_and_nothing_overflows(tmp_path, visit):
    text, tree = MARKUP + "x" * 200, {"tokens": [0, 1], "parents": [-1, 0], "path": [0]}
    fields = dict(id=text, category=text, prompt=text, error=text, pieces=[text] * 2, tree_pieces={"1": text})
    about = dict(config={text: text, "drafter": {"_target_": text}}, environment={"target": text}, notes=[text])
    write_run(tmp_path, [row(0, [1], trees=[tree], **fields), row(1, [2])], **about)
    page = visit(specloop.Report(tmp_path).save())
    assert page.evaluate("[window.hacked, document.images.length, document.scripts.length]") == [None, 0, 2]
    for selector in ("#name", "#prompt", "#problem", "#text .target", "#tree .refused", ".notes li", "dt", "option"):
        assert text in texts(page, selector), selector
    for width in (320, 1400):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def edges(page, selector):
    """The left and right edge of each element, in pixels."""
    boxes = (each.bounding_box() for each in page.locator(selector).all())
    return [(box["x"], box["x"] + box["width"]) for box in boxes]


@pytest.mark.parametrize("width", [360, 1200])
def test_speed_ups_start_at_1_and_no_interval_is_clipped(tmp_path, visit, width):
    page = visit(specloop.Report(write_gains_and_losses(tmp_path)).save())
    page.set_viewport_size({"width": width, "height": 800})
    one = edges(page, "#speedup u")[0][0]
    _, gain, loss, _ = edges(page, "#speedup .track i")
    unit = gain[1] - one  # the gain is 2×
    assert unit > 5 and [*gain, *loss] == pytest.approx([one, one + unit, one - unit / 2, one], abs=0.5)
    assert edges(page, "#speedup .track b")[-1] == pytest.approx((one - 0.9 * unit, one + 8 * unit), abs=1)
    colours = page.eval_on_selector_all("#speedup .track i", "all => all.map(i => getComputedStyle(i).backgroundColor)")
    assert colours[0] == colours[3] and len(set(colours)) == 3
    for chart in ("speedup", "category", "depth", "time_per_token"):
        start, end = edges(page, f"#{chart} .track")[0]
        marks = edges(page, f"#{chart} .track > *")
        assert marks and all(start <= left and right <= end for left, right in marks), chart
    assert texts(page, "#calibration .tally") == ["7", "1,200"]
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_500_prompts_can_be_searched_filtered_and_sorted(tmp_path, visit):
    rows = [row(number, [4 if number == 321 else 2] * 64) for number in range(500)]
    rows[77] = row(77, [1] * 64)
    fault = {"id": 400, "turn": 0, "position": 5, "kind": "fault"}
    page = visit(specloop.Report(write_run(tmp_path, rows, divergences=[fault])).save())
    assert page.evaluate("document.querySelectorAll('*').length") < 3000  # one turn's tokens at a time
    for order, first in (("best", "321"), ("worst", "77"), ("problems", "400")):
        page.select_option("#order", order)
        assert page.inner_text("#name") == first
    assert texts(page, ".parted") == [" w5"]
    page.select_option("#only", "b")
    page.fill("#search", "Question 49")
    assert texts(page, "#list b") == ["49", "491", "493", "495", "497", "499"]
    page.fill("#search", "nowhere")
    assert page.is_hidden("#turn")


def test_traced_outputs_in_a_notebooks_frame(tmp_path, visit):
    engine = Engine(Target.from_pretrained("tiny"), drafter=DraftModel("tiny"), tree=DynamicTree(nodes=6, depth=2))
    (output,) = engine.generate(["abab"], max_new_tokens=12, trace=True)
    (tmp_path / "cell.html").write_text(f'<meta charset="utf-8">{show(output, engine)._repr_html_()}', encoding="utf-8")
    frame = visit(tmp_path / "cell.html").frames[1]
    assert "".join(texts(frame, "#text")) == output.text
    assert len(texts(frame, "#text .draft")) == sum(output.accepted_per_step) > 0
    for step, (accepted, proposed) in enumerate(zip(output.accepted_per_step, output.proposed_per_step, strict=True)):
        frame.fill("#step", str(step))
        assert [len(texts(frame, f"#tree .{kind}")) for kind in ("draft", "refused")] == [accepted, proposed - accepted]
