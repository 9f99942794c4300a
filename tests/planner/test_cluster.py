import dataclasses
import json

import pytest

import meshwright as mw
from meshwright.planner.machine.units import FLOPS, RATE, SIZE, TIME

YAML = """\
# two servers
nodes: 2
per_node: 4
device:
  name: card
  memory: 80GiB
  flops: 20 TFLOP/s
  half_flops: 0.3PFLOPS
  memory_bandwidth: 2TB/s
within: {bandwidth: 300GB/s, latency: 5us}
between: {bandwidth: 400Gbit/s}
"""
TOML = """\
nodes = 2
per_node = 4
within = {bandwidth = "300GB/s", latency = "5 µs"}
between.bandwidth = "400Gbps"
[device]
name = "card"
memory = "80 gib"
flops = "20TFLOP/s"
half_flops = "300TFLOP/s"
memory_bandwidth = "2e3GB/s"
"""


def read(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return mw.Cluster.from_file(path)


def paddle(machines=2, gpus=2):
    """As PaddlePaddle writes it: each machine also lists a processor and a network card."""
    count = gpus + 2
    gpu = {"type": "GPU", "model": "A100-SXM4-40GB", "memory": "40", "sp_gflops": 19500}
    kinds = [*[gpu] * gpus, {"type": "CPU", "arch": "x86_64"}, {"type": "NIC", "local_id": "NIC"}]

    def link(source, target):
        fast = source // count == target // count and max(source % count, target % count) < gpus
        kind = {"type": "NVL", "bandwidth": 235} if fast else {"type": "PHB", "bandwidth": 24}
        return {"source_global_id": source, "target_global_id": target, **kind}

    def machine(ids):
        others = range(machines * count)
        return {
            "hostname": "host",
            "devices": [{"global_id": at, **kind} for at, kind in zip(ids, kinds, strict=True)],
            "links": [link(source, other) for source in ids for other in others if source != other],
        }

    return {"machines": [machine(range(at * count, (at + 1) * count)) for at in range(machines)]}


def test_units_tell_bits_from_bytes_and_powers_of_two_from_ten():
    assert (SIZE.read("1GB"), SIZE.read("1 GiB"), SIZE.read("1\u00a0gb")) == (1e9, 2**30, 1e9)
    assert [RATE.read(f"8{unit}") for unit in ("GB/s", "Gb/s", "gbit/s")] == [8e9, 1e9, 1e9]
    assert (FLOPS.read("2tflops"), TIME.read(".5ms")) == (2e12, 5e-4)
    for text in "8gb/s", "8", 8, "1,5GB/s", "-1GB/s", "1e999GB/s", "8GB":
        with pytest.raises(ValueError, match="such as 450GB/s"):
            RATE.read(text)


def test_the_formats_agree_however_they_are_saved(tmp_path):
    cluster = read(tmp_path, "a.yaml", YAML)
    assert (cluster.ranks, cluster.per_node, cluster.memory_bytes) == (8, 4, 80 << 30)
    assert (cluster.device.half_flops, cluster.between.bandwidth) == (3e14, 5e10)
    for name, text in ("a.YML", YAML), ("a.toml", TOML), ("a.json", cluster.text(".json")):
        again = read(tmp_path, name, text.replace("\n", "\r\n").encode("utf-8-sig"))
        assert again.text() == cluster.text()


@pytest.mark.parametrize("name", ["a.json", "a.toml", "a.yaml"])
def test_what_is_saved_is_read_again(tmp_path, name):
    cluster = mw.Cluster.preset("h100-80gb", nodes=3, per_node=2)
    cluster = dataclasses.replace(cluster, device=dataclasses.replace(cluster.device, name='é: "'))
    cluster.save(tmp_path / name)
    again = mw.Cluster.from_file(tmp_path / name)
    assert vars(again.device) == pytest.approx(vars(cluster.device))
    assert vars(again.between) == pytest.approx(vars(cluster.between))
    assert (again.ranks, again.per_node) == (6, 2)


def test_a_preset_supplies_what_the_file_leaves_out(tmp_path):
    cluster = read(tmp_path, "a.yaml", "preset: A100-80GB\nnodes: 010\nbetween: {bandwidth: 1GB/s}")
    usual = mw.Cluster.preset("a100-80gb", nodes=10)
    slower = dataclasses.replace(usual.between, bandwidth=1e9)
    assert cluster == dataclasses.replace(usual, between=slower)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("memory:", "memroy:", r"no field device\.memroy.\nDid you mean 'memory'\?"),
        ("80GiB", "80", r"device\.memory is '80'.\nExpected a size with its unit"),
        ("80GiB", "0GiB", r"device\.memory is .*\nExpected a positive"),
        ("400Gbit/s", "400Gbit", r"between\.bandwidth is '400Gbit'.\nExpected a bandwidth"),
        ("nodes: 2", "nodes: 2.5", "nodes is '2.5'.\nExpected a valid integer"),
        ("nodes: 2", "nodes: 0", "nodes is '0'.\nExpected greater than or equal to 1"),
        ("nodes: 2", "nodes: 100000", "devices is 400,000, and the planner takes at most"),
        ("nodes: 2", "nodes: 2\nnodes: 3", "'nodes' is given twice"),
        ("nodes: 2", "preset: h100", "preset is 'h100'.\nDid you mean 'h100-80gb'"),
        ("between: {bandwidth: 400Gbit/s}", "", r"between\.bandwidth is missing"),
        ("{bandwidth: 400Gbit/s}", "fast", "between is 'fast'.\nExpected a table"),
        ("  name", "\tname", "not valid YAML.*line 5"),
        (YAML, "", "it is empty"),
        (YAML, "[" * 5000, "nested too deeply"),
        (YAML, "#" * 70000, "larger than 64 KiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_file_is_named_with_its_field(tmp_path, old, new, message):
    with pytest.raises(mw.ClusterError, match=f"a.yaml: .*{message}") as caught:
        read(tmp_path, "a.yaml", YAML.replace(old, new))
    assert isinstance(caught.value, ValueError)


def test_files_that_cannot_be_read(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"none\.json"):
        mw.Cluster.from_file(tmp_path / "none.json")
    with pytest.raises(mw.ClusterError, match=r"End its name in \.json"):
        read(tmp_path, "a.txt", YAML)
    with pytest.raises(mw.ClusterError, match="not UTF-8"):
        read(tmp_path, "a.toml", TOML.encode("utf-16"))
    with pytest.raises(mw.ClusterError, match=r"nodes is True"):
        read(tmp_path, "a.json", '{"preset": "t4-16gb", "nodes": true}')


def test_the_cluster_json_of_paddlepaddle(tmp_path):
    content = paddle()
    cluster = read(tmp_path, "a.json", json.dumps(content))
    assert (cluster.ranks, cluster.per_node, cluster.memory_bytes) == (4, 2, 40 << 30)
    assert (cluster.device.half_flops, cluster.device.memory_bandwidth) == (312e12, 1555e9)
    assert (cluster.within.bandwidth, cluster.between.bandwidth) == (235e9, 12e9)
    content["machines"][1]["devices"][1] |= {"memory": 32, "hp_gflops": 1e5}
    content["machines"][1]["links"][4]["bandwidth"] = 40
    weaker = read(tmp_path, "a.json", json.dumps(content))
    assert (weaker.memory_bytes, weaker.device.half_flops) == (32 << 30, 1e14)
    assert weaker.within.bandwidth == 40e9


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("devices", {"memory": "much"}, r"machines\[1\].devices\[0\].memory is 'much'"),
        ("devices", {"sp_gflops": 0}, r"devices\[0\].sp_gflops is missing or 0"),
        ("devices", {"hp_glops": 1}, "the field 'hp_gflops' in place of 'hp_glops'"),
        ("devices", {"type": "gpu"}, r"devices\[0\].type is 'gpu'.\nExpected 'GPU'"),
        ("devices", {"type": "CPU"}, r"has 1 accelerators, and machines\[0\] 2"),
        ("devices", {"global_id": 0}, "global_id is 0, as an earlier one is"),
        ("links", {"target_global_id": 99}, r"links\[0\].target_global_id is 99"),
        ("links", {"bandwidth": -1}, r"links\[0\].bandwidth is -1"),
    ],
)
def test_a_wrong_paddlepaddle_file_is_named_with_its_field(tmp_path, part, change, message):
    content = paddle()
    content["machines"][1][part][0] |= change
    with pytest.raises(mw.ClusterError, match=message):
        read(tmp_path, "a.json", json.dumps(content))
