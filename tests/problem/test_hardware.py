"""The figures of known GPUs, and how a device is asked for them."""

import pytest

import laplacer as lp
from laplacer.problem.hardware import GPUS_FILE, KINDS
from laplacer.problem.yaml_files import read_yaml

DTYPES = ("float64", "float32", "tf32", "float16", "bfloat16", "float8")


def datasheet(**entry):
    return lp.Cluster([entry]).devices[0].datasheet


def teraflops(**entry):
    return pytest.approx([datasheet(**entry).peak_flops[dtype] / 1e12 for dtype in DTYPES])


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_has_a_source_and_figures_that_agree_with_each_other(kind):
    sheet = datasheet(kind=kind)
    assert read_yaml(GPUS_FILE)[kind]["source"]
    assert (sheet.kind, sheet.peak_flops) == (kind, KINDS[kind].peak_flops)
    peaks = [sheet.peak_flops[dtype] for dtype in DTYPES if dtype != "bfloat16"]
    assert peaks == sorted(peaks)
    assert 0.93 < sheet.memory / 2**30 / sheet.sold_as[0] <= 1
    # An SM has 64 or 128 lanes that each multiply and add once a cycle, at 1 to 2.7 GHz.
    assert 128e9 < sheet.peak_flops["float32"] / sheet.sms < 256 * 2.7e9


def test_a_dtype_without_units_of_its_own_runs_at_a_wider_ones_rate():
    assert teraflops(kind="V100") == [7.8, 15.7, 15.7, 125, 15.7, 125]
    assert teraflops(kind="A100") == [19.5, 19.5, 156, 312, 312, 312]


def test_a_devices_own_rates_scale_its_kinds():
    assert teraflops(kind="H100", half_flops=989e12 / 2) == [67, 67, 247.5, 494.5, 494.5, 989.5]
    assert teraflops(kind="V100", flops=31.4e12) == [15.6, 31.4, 31.4, 125, 31.4, 125]
    assert datasheet(kind="H100", memory_bandwidth="2.4 TB/s").memory_bandwidth == 2.4e12


def test_a_device_of_no_known_kind_has_its_own_rates_and_the_nearest_gpus_shape():
    mine = {"kind": "mine", "memory": 1e9, "flops": 20e12, "memory_bandwidth": 1.5e12}
    assert teraflops(**mine) == [20] * 6
    assert teraflops(**mine, half_flops=300e12) == [20, 20, 20, 300, 300, 300]
    sheet = datasheet(**mine, half_flops=300e12)
    assert (sheet.kind, sheet.architecture, sheet.sms) == ("", "", 108)
    assert datasheet(memory=1e9).kind == ""
    assert datasheet(kind="mine", memory=1e9) is None
