"""How much memory this process may use."""

from __future__ import annotations

from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
# A copy of the weights must leave room for the store, activations and the rest of the program.
MOST_OF_LIMIT = 2 / 3
MOST_OF_AVAILABLE = 1 / 2


def has_room(weight_bytes: int, copy_share: float) -> bool:
    """Say whether a copy of the weights fits beside them, at this share of their size."""
    copy_bytes = copy_share * weight_bytes
    memory = psutil.virtual_memory()
    limit = min([memory.total, *_cgroup_limits()])
    fits_limit = weight_bytes + copy_bytes <= MOST_OF_LIMIT * limit
    return fits_limit and copy_bytes <= MOST_OF_AVAILABLE * memory.available


def _cgroup_limits() -> list[int]:
    """List the limits that Slurm or a container has set. psutil sees only the whole machine."""
    if not MEMBERSHIP.exists():
        return []
    files = []
    for line in MEMBERSHIP.read_text().splitlines():
        _, controller, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for folder in own, *own.parents:
            files.append(CGROUPS / controller / folder / "memory.max")
            files.append(CGROUPS / controller / folder / "memory.limit_in_bytes")
    texts = [file.read_text().strip() for file in files if file.exists()]
    return [int(text) for text in texts if text.isdigit()]
