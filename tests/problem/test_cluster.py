import pytest

import laplacer as lp
from laplacer.problem.hardware import PRESETS

CLEAN = "devices:\n  - {count: 2, memory: 16 GiB}\nlink: {bandwidth: 12.5 GB/s, latency: 10 us}\n"


@pytest.fixture
def load(tmp_path):
    def read(text):
        (path := tmp_path / "mine.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return lp.load_cluster(path)

    return read


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n\r\n"),
        ("devices", "\ufeffdevices"),
        ("devices", "name: 2025\nlinks:\nnetwork:\ndevices"),
        *(
            ("16 GiB", size)
            for size in ("16gib", "16384 MiB", "17179869184", "17.179869184e9", "17.179869184GB")
        ),
        *(("12.5 GB/s", rate) for rate in ("100 Gbit/s", "100Gb/s", "100 gbps", "12.5GBps", "12.5e9")),
        *(("10 us", time) for time in ("10us", "10 µs", "10 μs", "0.01ms", "1e-5")),
    ],
)
def test_files_as_people_type_them_read_like_the_clean_one(load, old, new):
    cluster = load(CLEAN.replace(old, new))
    assert cluster.memory == pytest.approx([2**34] * 2)
    assert (cluster.bandwidth[0, 1], cluster.latency[1, 0]) == pytest.approx((12.5e9, 1e-5))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("memory", "memroy"), r"devices\[0\].*Did you mean 'memory'"),
        (CLEAN.replace("16 GiB", "-1"), r"devices\[0\].memory = -1"),
        (CLEAN.replace("16 GiB", ".nan"), r"memory = nan"),
        (CLEAN.replace("16 GiB", "16 bananas"), "such as 16 GiB"),
        (CLEAN.replace("12.5 GB/s", "12 gb/s"), "bits or bytes"),
        (CLEAN.replace("12.5 GB/s", "'12,5 GB/s'"), "point for decimals"),
        (CLEAN.replace("memory: 16 GiB", "kind: V10"), "Did you mean 'V100'"),
        (CLEAN.replace("2,", "2000,"), "1024"),
        (CLEAN.partition("link")[0], "no link leads from device 0 to device 1"),
        (CLEAN + "links: [{from: 0, to: 2, bandwidth: 1}]", "names device 2"),
        (CLEAN + "link: {bandwidth: 1}", "'link' is given twice"),
        (CLEAN + "version: 2", "newer"),
        (CLEAN[:30], "line 2: not valid YAML"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        ("", "key: value"),
        (CLEAN.replace("  -", "\t-"), r"line 2: not valid YAML: .*'\\t- "),
        (CLEAN.replace("16 GiB", "0x" + "f" * 4300), "line 2: .*limit of 100 digits"),
        (CLEAN + f"links: [{{from: &all {[0] * 3000}, to: *all, bandwidth: 1}}]", "9,000,000 pairs"),
        ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(30)), "20 levels"),
        ("[" * 1000, "limit of 20 levels"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)), "limit"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_bad_files_are_refused(load, text, message):
    with pytest.raises(lp.LaplacerError, match=rf"mine\.yaml: .*{message}"):
        load(text)


@pytest.mark.parametrize("name", PRESETS)
def test_presets_load_in_any_case_and_survive_a_file(tmp_path, name):
    cluster = lp.load_cluster(name.upper())
    cluster.save(tmp_path / "c.yaml")
    assert lp.load_cluster(tmp_path / "c.yaml").fingerprint == cluster.fingerprint


def test_a_known_kind_brings_its_datasheet():
    (device,) = lp.Cluster([{"kind": "rtx 4090", "memory": "20 GiB"}]).devices
    assert (device.kind, device.memory, device.flops) == ("RTX4090", 20 * 2**30, 82.6e12)


def test_letter_case_makes_no_other_kind_or_host():
    devices = [{"kind": "Generic", "memory": 1, "host": "Big"}, {"memory": 1, "host": "big"}]
    cluster = lp.Cluster(devices, {"bandwidth": 2}, network={"bandwidth": 1})
    assert (cluster.devices[0].flops, cluster.bandwidth[0, 1]) == (15.7e12, 2)


def test_a_quoted_false_shares_no_link():
    assert lp.Cluster([{"count": 3, "memory": 1}], {"bandwidth": 1, "shared": "false"}).num_links == 7


def test_pairs_between_hosts_share_the_senders_network_card():
    cluster = lp.load_cluster("two-host")
    assert len({*cluster.link_of[:4, 4:].ravel()}) == 1
    assert cluster.link_of[0, 4] != cluster.link_of[4, 0]
    assert (cluster.bandwidth[0, 4], cluster.bandwidth[0, 1]) == (12e9, 240e9)


def test_a_mistyped_preset_gets_the_nearest():
    with pytest.raises(lp.LaplacerError, match="Did you mean '4xV100-pcie'"):
        lp.load_cluster("4xV100-pci")
