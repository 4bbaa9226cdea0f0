from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from specloop import SpecloopError
from specloop.storage import remove_leftovers, replacing


def test_a_failed_replacement_keeps_the_old_folder(tmp_path, monkeypatch):
    (tmp_path / "head").mkdir()
    (tmp_path / "head/weights").write_text("old")

    def full(*paths):
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "replace", full)
    with pytest.raises(SpecloopError, match=r"cannot write .*head: No space"), replacing(tmp_path / "head") as scratch:
        scratch.mkdir()
    assert [path.name for path in tmp_path.rglob("*")] == ["head", "weights"]


def test_what_a_killed_writer_left_is_removed(tmp_path):
    unfinished = replacing(tmp_path / "shard.tap2")
    (unfinished.__enter__().parent / ".tmp1234").write_text("half")
    remove_leftovers(tmp_path, "shard")
    assert not list(tmp_path.iterdir())


def test_files_get_the_usual_permissions(tmp_path):
    (tmp_path / "usual").touch()
    with replacing(tmp_path / "tensors") as scratch:
        save_file({"a": torch.zeros(1)}, scratch)
    assert (tmp_path / "tensors").stat().st_mode == (tmp_path / "usual").stat().st_mode
