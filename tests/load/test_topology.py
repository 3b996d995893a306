"""Threads by physical cores, and `numa=`, on faked topologies."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tiny
from families import family
from platforms import on_linux
from rushlight import Model
from rushlight._load import system, topology

pytestmark = on_linux


def fake(root, nodes, siblings=(), current=0):
    files = {f"sys/devices/system/node/node{n}/cpulist": cpus for n, cpus in enumerate(nodes)}
    for cpu, cpus in enumerate(siblings):
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = cpus
    files["proc/thread-self/stat"] = "7 (a) b) S" + " 0" * 35 + f" {current} 0 0"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("siblings", "allowed", "threads"),
    [
        (["0,4", "1,5", "2,6", "3,7"] * 2, range(8), 4),
        (["0,4", "1,5", "2,6", "3,7"] * 2, [0, 4, 5], 2),
        (["0-1", "0-1", "2-3", "2-3", "4", "5", "6", "7"], range(8), 6),
        ([], range(8), 8),
    ],
)
def test_the_default_is_a_thread_for_each_core(tmp_path, monkeypatch, siblings, allowed, threads):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(allowed))
    assert system.default_threads(root=fake(tmp_path, [], siblings)) == threads


def test_each_mode_takes_its_nodes_within_the_affinity_mask(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2, 3, 6, 7})
    root = fake(tmp_path, ["0-1,4-5", "", "2-3,6-7", "8-9"], ["0,4", "1,5", "2,6", "3,7"] * 2, 6)
    for mode in ("distribute", "numactl"):
        assert topology.numa_nodes(mode, root) == [[0, 1], [2, 3, 6, 7]]
    assert topology.numa_nodes("isolate", root) == [[2, 3, 6, 7]]
    assert system.default_threads([[0, 1]], root) == 2
    assert system.default_threads([[2, 3, 6, 7]], root) == 2
    with pytest.raises(ValueError, match="distribute, isolate, numactl"):
        topology.numa_nodes("everywhere", root)
    with pytest.raises(ValueError, match="needs Linux"):
        topology.numa_nodes("isolate", root / "hidden")


@pytest.mark.parametrize("mmap", [False, True])
def test_threads_stay_on_their_nodes_and_no_bit_changes(tmp_path, monkeypatch, mmap):
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2:
        pytest.skip("needs two CPUs")
    first, second = sorted(allowed)[:2]
    root = fake(tmp_path, [f"{first}", f"{second}"])
    monkeypatch.setattr(topology, "numa_nodes", partial(topology.numa_nodes, root=root))
    folder, before = family("qwen3-moe").write_folder(tmp_path / "model"), threads()
    with Model.load(folder, numa="distribute", threads=4, mmap=mmap) as model:
        logits = model.logits(tiny.TOKENS)
        own = {name: os.sched_getaffinity(id) for id, name in threads().items() - before.items()}
    names = ["rushlight", "rushlight-1", "rushlight-2", "rushlight-3"]
    assert [own[name] for name in names] == [{first}, {first}, {second}, {second}]
    assert os.sched_getaffinity(0) == allowed
    with Model.load(folder) as model:
        assert np.array_equal(model.logits(tiny.TOKENS), logits)


def threads():
    tasks = Path("/proc/self/task").iterdir()
    return {int(task.name): (task / "comm").read_text().strip() for task in tasks}
