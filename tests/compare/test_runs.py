import pytest

import specloop
from tests.reporting.folders import PROMPTS, write_run


def test_a_row_for_each_run_or_turn(tmp_path):
    write_run(tmp_path / "0", intervals={"acceptance_length": [1.5, 2]}, config={"sampling": {"stop": ["."]}})
    write_run(tmp_path / "1", PROMPTS[:2], config={"tree": {"depth": 8}})
    runs = specloop.load_results(tmp_path, [str(tmp_path / "0")])
    assert list(runs.columns[:4]) == ["run", "folder", "mode", "fidelity"]
    assert runs[["run", "tree.depth", "counts.steps"]].to_numpy().tolist() == [["0", 3, 18], ["1", 8, 5]]
    assert (runs["acceptance_length_low"][0], runs["sampling.stop"][0], runs["drafter"][0]) == (1.5, '["."]', "NGram")
    assert runs["speedup"].dtype == float and runs["speedup"].isna().all()

    turns = specloop.load_results(tmp_path, per="turn")
    sums = turns.groupby("run")[["emitted", "steps"]].sum()
    assert (len(turns), list(sums["emitted"] / sums["steps"])) == (8, list(runs["acceptance_length"]))


def test_what_is_left_out_is_named(tmp_path):
    write_run(tmp_path / "0")
    (tmp_path / "loop").symlink_to(tmp_path)
    write_run(tmp_path / "1", format=2)
    with pytest.warns(UserWarning, match="1 is left out.*format 2"):
        assert list(specloop.load_results(tmp_path)["run"]) == ["0"]
    with pytest.raises(specloop.SpecloopError, match="format 2"):
        specloop.load_results(tmp_path / "1")
    with pytest.raises(specloop.SpecloopError, match="per must be one of run, turn"):
        specloop.load_results(tmp_path, per="prompt")
