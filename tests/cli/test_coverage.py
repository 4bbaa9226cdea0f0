"""A trimmed drafter from the command line: where its counts are kept, and the coverage that the run reports."""

import pytest
from safetensors.torch import load_file

from specloop.drafters import ranking


@pytest.mark.parametrize("mode", ["live", pytest.param("replay", marks=pytest.mark.slow)])
def test_a_run_reports_the_share_of_tokens_that_could_be_drafted(run, tmp_path, monkeypatch, capsys, mode):
    monkeypatch.setattr(ranking, "_PROMPTS", 2)
    monkeypatch.setattr(ranking, "_rankings", {})
    drafter = "drafter=draft_model", "drafter.name=tiny", "drafter.quantization=q8_0", "drafter.vocab_size=100"
    folder = run(*drafter, f"cache_dir={tmp_path / 'own'}", f"eval.mode={mode}", "eval.report=true")
    (file,) = (tmp_path / "own/token_counts").iterdir()
    kept = ranking.rank(ranking.Usage(**load_file(file)), [257]) < 100
    tokens = [token for answer in folder.tokens for token in answer[1:]]
    share = int(kept[tokens].sum()) / len(tokens)
    assert 0 < folder.results["metrics"]["vocabulary_coverage"] == share < 1
    assert "Tokens in the draft vocabulary" in capsys.readouterr().out
    assert "Vocabulary coverage" in (folder.path / "report.html").read_text()
