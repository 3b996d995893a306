"""Which CPUs share a physical core or a NUMA node."""

import os
import sys
from pathlib import Path
from typing import Literal, TypeAlias, get_args

from .. import _core

Numa: TypeAlias = Literal["distribute", "isolate", "numactl"]


def physical_cores(nodes: list[list[int]] | None = None, root: Path = Path("/")) -> int:
    """The cores of some NUMA `nodes`, or all that this process may run on. The hardware threads of
    one core count once."""
    if sys.platform != "linux":
        return _core.physical_cores()
    cpus = [cpu for node in nodes for cpu in node] if nodes else os.sched_getaffinity(0)
    folder = root / "sys/devices/system/cpu"
    lists = {cpu: folder / f"cpu{cpu}/topology/thread_siblings_list" for cpu in cpus}
    # A sandbox may hide the topology, and then each CPU counts as a core.
    return len({min(_read_cpus(it)) if it.exists() else cpu for cpu, it in lists.items()})


def numa_nodes(mode: str, root: Path = Path("/")) -> list[list[int]]:
    """The CPUs of each node that a model is to run on, of those that this process may use."""
    if mode not in get_args(Numa):
        raise ValueError(f"numa is {mode!r}, but must be one of: {', '.join(get_args(Numa))}")
    lists = (root / "sys/devices/system/node").glob("node*/cpulist")
    if sys.platform != "linux" or not (nodes := sorted(_read_cpus(it) for it in lists)):
        raise ValueError("numa needs Linux, with its nodes listed in /sys/devices/system/node")
    allowed = set(os.sched_getaffinity(0))
    nodes = [own for node in nodes if (own := sorted(allowed.intersection(node)))]
    if mode == "isolate":
        # The 39th field, counted past the program's name, which may contain anything.
        current = int((root / "proc/thread-self/stat").read_text().rpartition(")")[2].split()[36])
        return [node for node in nodes if current in node]
    return nodes


def _read_cpus(path: Path) -> list[int]:
    """Reads a list such as `0-3,8`. A node with only memory has an empty one."""
    ranges = (part.split("-") for part in path.read_text().replace(",", " ").split())
    return [cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)]
