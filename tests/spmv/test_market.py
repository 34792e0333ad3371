import pytest

from laplacer import LaplacerError, spmv

TEXT = "%%MatrixMarket matrix coordinate real symmetric\n% é\n2 2 2\n1 1 1.5\n2 1 -2e0\n"


def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path):
    (tmp_path / "a.mtx").write_bytes((TEXT + "\n").replace("\n", "\r\n").encode("utf-8-sig"))
    assert spmv.read_matrix(tmp_path / "a.mtx").toarray().tolist() == [[1.5, -2], [-2, 0]]


@pytest.mark.parametrize(
    ("kind", "body", "expected"),
    [
        ("coordinate real", "1 2 2\n\n  1\t1 +1.E+2 \n1 2 -Inf", [[100, -float("inf")]]),
        ("coordinate complex", "1 1 1\n1 1 .5 -2", [[0.5 - 2j]]),
        ("coordinate pattern", "1 2 1\n1 2", [[0, 1]]),
        ("array integer", "2 1\n3\n-4", [[3], [-4]]),
        ("array real", "0 2", []),
    ],
)
def test_every_field_and_storage_is_read(tmp_path, kind, body, expected):
    (tmp_path / "a.mtx").write_text(f"%%MatrixMarket matrix {kind} general\n{body}")
    assert spmv.read_matrix(tmp_path / "a.mtx").toarray().tolist() == expected


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("1.5", "1,5", "line 4"),
        ("1.5", "1.5-100", "line 4"),
        ("-2e0", "-2 1", "line 5"),
        ("real", "pattern", "not 2 plain numbers"),
        ("2 2 2", "2 2 3", "Truncated"),
        ("2 1 -", "3 1 -", "out of bounds"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, old, new, reason):
    (tmp_path / "a.mtx").write_text(TEXT.replace(old, new), "utf-8")
    with pytest.raises(LaplacerError, match=rf"a\.mtx.*{reason}"):
        spmv.read_matrix(tmp_path / "a.mtx")
