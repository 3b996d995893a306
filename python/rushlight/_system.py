"""What the machine allows this process, and where it keeps caches."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def cache_folder() -> Path:
    """Where quantized weights are kept."""
    if folder := os.environ.get("RUSHLIGHT_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rushlight")


def memory_limit(root: Path = Path("/")) -> int:
    """The bytes of memory that the machine has, or fewer if a cgroup says so."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for file in _limit_files(root):
        # A level may have no such file, or say "max".
        with suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files(root: Path) -> Iterator[Path]:
    """The limit of this process's cgroup and of each above it, in version 1 or 2."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            path = Path(group.lstrip("/"))
            for level in (path, *path.parents):
                yield root / "sys/fs/cgroup" / controllers / level / name
