import shutil
import subprocess

import pytest

from laplacer.experiments.origin import commit_of


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_only_a_checkout_of_laplacer_has_a_commit_and_edited_source_is_marked(tmp_path, monkeypatch):
    for name in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "laplacer"')
    assert commit_of(tmp_path) == ""
    git = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@b", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)[:10]
    (tmp_path / "notes.md").touch()
    assert commit_of(tmp_path) == commit
    (tmp_path / "src").mkdir()
    (tmp_path / "src/new.py").touch()
    assert commit_of(tmp_path) == f"{commit}+modified"
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "theirs"')
    assert commit_of(tmp_path) == ""
