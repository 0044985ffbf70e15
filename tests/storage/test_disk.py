import os

import pytest

from potluck.storage.disk import commit, draft_folder, replacing


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), replacing(path) as draft:
        draft.write_text("half")
        raise OSError("full")
    assert os.listdir(tmp_path) == ["file"] and path.read_text() == "old"


def test_a_folder_is_replaced_whole_and_a_killed_writers_draft_is_not_reused(tmp_path):
    for name in ("folder", "draft"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "stale").touch()
    with draft_folder(tmp_path / "draft") as draft:
        (draft / "new").touch()
        assert os.listdir(tmp_path / "folder") == ["stale"]
        commit({draft: tmp_path / "folder"})
    assert os.listdir(tmp_path) == ["folder"] and os.listdir(tmp_path / "folder") == ["new"]
