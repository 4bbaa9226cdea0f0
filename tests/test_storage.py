import resource
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from specloop import SpecloopError
from specloop.storage import append_lines, check_format, remove_leftovers, replacing, save_sealed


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


def test_a_folder_that_a_killed_writer_had_moved_aside_is_put_back(tmp_path):
    (tmp_path / "my.head").mkdir()
    unfinished = replacing(tmp_path / "my.head")
    (tmp_path / "my.head").rename(unfinished.__enter__().with_name("old"))
    remove_leftovers(tmp_path, "my.head")
    assert [path.name for path in tmp_path.iterdir()] == ["my.head"]


def test_a_sealed_file_is_always_the_same_and_no_flipped_bit_changes_its_tensors_unseen(tmp_path):
    path, tensors, contents = tmp_path / "sealed", {"b": torch.arange(3), "é": torch.ones(2, 2)}, set()
    for _ in range(8):
        save_sealed(save_file, tensors, path, {"specloop_format": "1", "format": "pt"})
        contents.add(path.read_bytes())
    (content,) = contents
    check_format(path, "1")
    for bit in range(0, 8 * len(content), 7):
        path.write_bytes((int.from_bytes(content) ^ 1 << bit).to_bytes(len(content)))
        try:
            check_format(path, "1")
        except SpecloopError as error:
            assert str(path) in str(error)
        else:  # the flip was in the seal's own name, or in padding
            torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)


def test_files_get_the_usual_permissions(tmp_path):
    (tmp_path / "usual").touch()
    with replacing(tmp_path / "tensors") as scratch:
        save_file({"a": torch.zeros(1)}, scratch)
    assert (tmp_path / "tensors").stat().st_mode == (tmp_path / "usual").stat().st_mode


@pytest.mark.parametrize("whole", [b"", b"one\n"])
@pytest.mark.parametrize("torn", [0, 1, 4096, 9000])
def test_a_torn_line_does_not_spoil_the_next(tmp_path, whole, torn):
    (path := tmp_path / "lines").write_bytes(whole + b"x" * torn)
    append_lines(path, b"two\n")
    assert path.read_bytes() == whole + b"two\n"


def test_a_write_that_fails_part_way_is_taken_back(tmp_path):
    append_lines(path := tmp_path / "lines", b"one\n")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            append_lines(path, b"two\nthree\n")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    append_lines(path, b"four\n")
    assert path.read_bytes() == b"one\nfour\n"
