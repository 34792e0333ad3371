import pytest

import laplacer as lp
from laplacer.problem.hardware import PRESETS
from laplacer.rl.curriculum import draw_problem
from laplacer.sources.generators import FAMILIES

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
        *(("16 GiB", size) for size in ("16Gi", "17.179869184G", "16 gibibytes", "16\u00a0GiB")),
        *(("12.5 GB/s", rate) for rate in ("100 Gb/S", "100 Gb/sec", "100 GbPS", "100 GBIT/S", "100GbE")),
        *(("12.5 GB/s", rate) for rate in ("12.5 GB/sec", "12.5 GB / S", "12.5 gigabytes per second")),
        *(("10 us", time) for time in ("10 usec", "10 microseconds", "10000 ns")),
        ("count: 2", "count: 02"),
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
        *(
            (CLEAN.replace("12.5 GB/s", rate), "bits or bytes")
            for rate in ("12 gb/s", "12 gb/S", "12 gb/sec", "12 gib/s", "12 GBPS", "100G", "12 G/s")
        ),
        (CLEAN.replace("16 GiB", "16 Gbit"), "such as 16 GiB"),
        (CLEAN.replace("count: 2", "count:2"), r"devices\[0\]: .*Write `count: 2`"),
        (CLEAN.replace("count: 2", "cuont: "), "Did you mean 'count'"),
        (CLEAN.replace("count: 2", "count: yes"), "count = True: expected a number"),
        (CLEAN.replace("count: 2", "speed: 2,5"), "a comma cuts 5 off"),
        (CLEAN.replace("latency: 10", "latency=10"), "link: .*Write `latency: 10 us`"),
        (CLEAN.replace("12.5", "12,5"), "link: a comma cuts '5 GB/s' off"),
        (CLEAN.replace("16 GiB", "1 GB, memory: 2 GB"), "line 2: the key 'memory' is given twice"),
        ("devices:\n  - kind: T4\n    host: a, count:4", "`count` is read as part of this name"),
        (CLEAN + "links: [{from: 0, to: 1,0, bandwidth: 1e9}]", "a list in brackets"),
        (CLEAN + "links: [{from: 0, to: 1:3, bandwidth: 1e9}]", r"to\[0\] = '1:3'"),
        (CLEAN + "links: [{from: 0, senders: 1, to: 1, bandwidth: 1e9}]", "mean the same"),
        (CLEAN.replace("count: 2", f"count: 1000, host: {'h' * 2000}"), "at most 1000 characters"),
        (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 1000}]", "characters, with aliases expanded"),
        (CLEAN.replace("12.5 GB/s", "'12,5 GB/s'"), "point for decimals"),
        (CLEAN.replace("memory: 16 GiB", "kind: V10"), "Did you mean 'V100'"),
        (CLEAN.replace("2,", "2000,"), "1024"),
        (CLEAN.partition("link")[0], "no link leads from device 0 to device 1"),
        (CLEAN + "links: [{from: 0, to: 2, bandwidth: 1}]", "names device 2"),
        (CLEAN.replace("16 GiB", "16 GiB, reserve: 16 GiB"), "a reserve of 16.00 GiB leaves nothing"),
        (CLEAN.replace("16 GiB", "16 GiB, reserve: -1"), "reserve = -1"),
        (CLEAN + "network: {bandwidth: 1 GB/s, cards: 2, shared: false}", "Drop `shared`"),
        (CLEAN + "link: {bandwidth: 1}", "'link' is given twice"),
        (CLEAN + "version: 3", "newer"),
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


@pytest.mark.parametrize(
    ("entry", "usable_mebibytes", "reserve_mebibytes"),
    [
        ({"kind": "T4"}, 13824, 1536),
        ({"kind": "V100-32GB"}, 30362, 2406),
        ({"kind": "T4", "reserve": 0}, 15360, 0),
        ({"kind": "T4", "reserve": "1 GiB"}, 14336, 1024),
        ({"kind": "T4", "memory": "15 GiB"}, 15360, 0),
        ({"memory": "15 GiB", "reserve": "1 GiB"}, 14336, 1024),
    ],
)
def test_only_a_kinds_own_memory_has_a_reserve_unasked(tmp_path, entry, usable_mebibytes, reserve_mebibytes):
    (made := lp.Cluster([entry])).save(tmp_path / "c.yaml")
    for cluster in (made, lp.load_cluster(tmp_path / "c.yaml")):
        assert (cluster.memory[0] / 2**20, cluster.reserve[0] / 2**20) == (
            usable_mebibytes,
            reserve_mebibytes,
        )
        assert cluster.devices[0].memory == cluster.memory[0]
    assert made.with_memory("1 GiB").memory[0] == 2**30


@pytest.mark.parametrize("rates", ["", ", flops: 9.0e+13, memory_bandwidth: 8.0e+11"])
def test_a_kind_of_ones_own_in_version_1_gains_nothing_now_that_it_is_known(load, tmp_path, rates):
    text = f"devices: [{{kind: l40s, memory: 48 GB{rates}}}]"
    (old := load(f"version: 1\n{text}")).save(tmp_path / "again.yaml")
    for (device,) in (old.devices, lp.load_cluster(tmp_path / "again.yaml").devices):
        assert (device.kind, device.memory, device.half_flops, device.launch_overhead) == (
            "l40s",
            48e9,
            None,
            0,
        )
    assert load(text).devices[0].half_flops == 362e12


def test_letter_case_makes_no_other_kind_or_host():
    devices = [{"kind": "Generic", "memory": 1, "host": "Big"}, {"memory": 1, "host": "big"}]
    cluster = lp.Cluster(devices, {"bandwidth": 2}, network={"bandwidth": 1})
    assert (cluster.devices[0].flops, cluster.bandwidth[0, 1]) == (15.7e12, 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("12.5 GB/s", "25", "link.bandwidth = 25 has no unit, .* `25 GB/s`"),
        ("16 GiB", "'81920'", r"devices\[0\].memory = 81920 has no unit"),
        ("16 GiB", "16 GiB, reserve: 2", "reserve = 2 has no unit"),
        ("10 us", "10", "link.latency = 10 has no unit, .* `10 us`"),
        ("16 GiB", "16 GiB, flops: 312", "flops = 312 has no unit"),
        ("16 GiB", "16 GiB, half_flops: 19.5", "half_flops = 19.5 has no unit"),
        ("16 GiB", "16 GiB, memory_bandwidth: 2039", "memory_bandwidth = 2039 has no unit"),
        ("16 GiB", "16 GiB, launch_overhead: 5", "launch_overhead = 5 has no unit"),
        ("10 us", "10 us, shared: flase", "'flase' is read as the name of one link"),
        ("link:", "network: {bandwidth: 1 GB/s}\nlink:", "network has no effect"),
        ("link:", "links: [{from: 1, to: 1, bandwidth: 1e9}]\nlink:", r"links\[0\] has no effect"),
        (
            "link:",
            "links: [{from: 0, to: 1, bandwidth: 1e9}, {from: 1, to: 0, bandwidth: 2e9}]\nlink:",
            r"links\[0\] has no effect",
        ),
    ],
)
def test_what_can_hardly_be_meant_gets_one_warning(load, old, new, message):
    with pytest.warns(UserWarning, match=rf"mine\.yaml: .*{message}") as caught:
        load(CLEAN.replace(old, new))
    assert [one.filename for one in caught] == [__file__]


@pytest.mark.parametrize(
    "make",
    [
        lambda: lp.Cluster([{"memory": 80}]),
        lambda: lp.Cluster.from_dict({"devices": [{"memory": 80}]}),
        lambda: lp.load_cluster("2xV100-pcie").with_memory(80),
    ],
)
def test_a_missing_unit_gets_a_warning_in_python_too(make):
    with pytest.warns(UserWarning, match="memory = 80 has no unit") as caught:
        assert make().memory[0] == 80
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_sound_figures_and_our_own_clusters_get_no_warning():
    lp.Cluster([{"count": 2, "memory": "80 B"}], {"bandwidth": "25 B/s", "latency": "10 s", "shared": "bus"})
    lp.Cluster([{"count": 2, "memory": 8e9, "flops": 1e12}], {"bandwidth": 1e9, "latency": 1e-5})
    draw_problem([0], list(FAMILIES), [])


def test_hosts_that_yaml_would_take_for_one_number_stay_apart(load):
    hosts = ", ".join(f"{{kind: T4, host: {host}}}" for host in ("1.1", "1.10", "8", "010"))
    assert load(f"devices: [{hosts}]\nlink: {{bandwidth: 1e9}}").host_of.tolist() == [0, 1, 2, 3]


def test_a_launch_overhead_of_zero_survives_a_copy():
    cluster = lp.Cluster([{"kind": "A100", "launch_overhead": 0}])
    assert cluster.with_memory("1 GB").devices[0].launch_overhead == 0


def test_a_quoted_number_names_a_link():
    links = [{"from": 0, "to": 1, "bandwidth": 1e9, "shared": "1"}]
    cluster = lp.Cluster([{"count": 2, "kind": "T4"}], links=links)
    assert cluster.link_of[0, 1] == cluster.link_of[1, 0]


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
