"""Records a Mooncake trace's prefix hit rate at each capacity, and with no limit.

Usage: python paper/replay.py TRACE FILE
"""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
from pathlib import Path

from chunkreuse.store.replay import replay
from chunkreuse.tasks.io.traces import read_trace

BLOCK_TOKENS, CAPACITIES = 512, (2**18, 2**23)


def main(trace: Path, out: Path) -> None:
    requests = read_trace(trace, BLOCK_TOKENS)
    whole = len({key for request in requests for key in request.keys}) * BLOCK_TOKENS
    rates = [asdict(replay(requests, capacity, BLOCK_TOKENS)) for capacity in (*CAPACITIES, whole)]
    out.write_text(
        json.dumps({"format_version": 1, "requests": len(requests), "rates": rates}, indent=1) + "\n"
    )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
