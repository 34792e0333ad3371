import numpy as np
import pytest

import laplacer as lp
from laplacer.collectives import nccl_seconds
from laplacer.fidelity.collectives import compare

HEADER = "gpu,interconnect,collective,ranks,ranks_per_node,size_bytes,time_ms,source\n"
ROW = "H100-SXM-80GB,efa_400gbps_per_node,all_reduce,4,2,1048576,0.5,mine:run\n"


@pytest.fixture
def rows_of(tmp_path):
    def read(text):
        (tmp_path / "collectives").mkdir()
        (tmp_path / "collectives/aic_nccl.csv").write_text(text)
        return compare(tmp_path)

    return read


def test_a_row_is_predicted_on_its_machines_preset(rows_of):
    (row,) = rows_of(HEADER + ROW + ROW.replace("all_reduce", "alltoall"))
    cluster = lp.load_cluster("16xH100", network="400 Gbit/s")
    assert row.predicted_seconds == nccl_seconds("all_reduce", 2**20, cluster, devices=[0, 1, 8, 9])
    assert (row.source, row.hosts, row.measured_seconds, row.is_fitted) == ("mine", 2, 5e-4, False)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("time_ms", "time", "the column 'time_ms' is missing"),
        ("0.5", "soon", "could not convert .*'soon'"),
        ("0.5", "nan", "Give positive numbers"),
        (",0.5,mine:run", "", "6 values for 8 columns"),
        ("H100", "X1", "is not known"),
    ],
)
def test_a_bad_row_is_refused(rows_of, old, new, message):
    with pytest.raises(lp.LaplacerError, match=rf"aic_nccl\.csv: line 2: .*{message}"):
        rows_of((HEADER + ROW).replace(old, new))


def test_a_folder_without_measurements_is_refused(tmp_path):
    with pytest.raises(lp.LaplacerError, match="has none of"):
        compare(tmp_path)


@pytest.mark.parametrize("collective", ["all_reduce", "send"])
def test_held_out_measurements_are_within_15_percent_at_the_median(shared_data, collective):
    rows = [row for row in compare(shared_data / "gpu") if not row.is_fitted and not row.caveat]
    errors = [abs(row.error) for row in rows if row.collective == collective and row.nbytes >= 2**20]
    assert len(errors) > 50 and np.median(errors) < 0.15
