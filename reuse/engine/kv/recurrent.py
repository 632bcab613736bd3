"""A hybrid model's recurrent states. One is saved at each entry's end, and only there can a request resume.

A layer that computes every token after the exact prefix starts from that prefix's state, and so is exact.
Any other starts from the last hit's state and replays its rows in order: LinearKV's rule (arXiv 2608.11231).
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from chunkreuse.engine.kv.slots import Slots
from chunkreuse.engine.plan import Hit
from chunkreuse.kernels.layout import State
from chunkreuse.model.variants.recurrent import Mixer
from chunkreuse.store.store import Handle


class States:
    """One request's recurrent states, each kept under the slot that it comes before."""

    def __init__(self, length: int, hits: Sequence[tuple[Hit, Handle]]) -> None:
        self.cuts: Collection[int] = ()  # more states to keep. No token after a cut may be left out
        self.made: dict[int, dict[int, State]] = {}  # by slot, then by layer
        exact = [(hit, handle) for hit, handle in hits if hit.exact]
        self.exact_end = sum(hit.length for hit, _ in exact)
        self._length = length
        self._lead = hits[len(exact)][0].slot - self.exact_end if len(hits) > len(exact) else 0
        self._exact = exact[-1][1] if exact else None  # the handle of the last exact hit
        self._last = hits[-1][1] if hits else None

    @property
    def nbytes(self) -> int:
        return sum(
            part.nbytes for layers in self.made.values() for state in layers.values() for part in state
        )

    def drop_cuts(self) -> None:
        """Free the states inside the prompt, once they have been stored."""
        self.made = {slot: layers for slot, layers in self.made.items() if slot >= self._length}

    def answered(self, end: int) -> None:
        """Free the answer's states, but for the one at `end`."""
        self.made = {
            slot: layers for slot, layers in self.made.items() if slot <= self._length or slot == end
        }

    def replays(self, layer: int, rows: Slots, answering: bool, at: int) -> list[Replay]:
        """Say how a layer's rows go through its mixer. They start at row `at` of the packed batch."""
        if answering:
            first = int(rows.host[0])
            return [Replay(self.made, self.made[first][layer], at, first, deque([first + len(rows)]))]
        exact = self._exact.pages.states[layer] if self._exact else None
        last = self._last.pages.states[layer] if self._last else None
        whole = len(rows) == self._length - self.exact_end
        # New text before the first approximate hit is exact, as it would be had it been stored.
        lead = 0 if whole else self._lead
        first = self._length - len(rows) + lead
        state = exact if whole else last
        if first in self.cuts and state:
            self.made.setdefault(first, {})[layer] = state
        ends = deque([*sorted(cut for cut in self.cuts if first < cut < self._length), self._length])
        rest = Replay(self.made, state, at + lead, first, ends)
        return [Replay({}, exact, at, 0, deque([lead])), rest] if lead else [rest]


@dataclass
class Replay:
    """The rows of one request that have yet to go through a layer's mixer."""

    made: dict[int, dict[int, State]]  # takes the state at each of `ends`
    state: State | None
    row: int  # among the packed rows
    slot: int
    ends: deque[int]


def mix(mixer: Mixer, layer: int, hidden: Tensor, replays: Sequence[Replay]) -> Tensor:
    """Run a mixer on packed rows. Stretches of one length, as in decoding, go through it together."""
    outputs: dict[int, Tensor] = {}
    while going := [replay for replay in replays if replay.ends]:
        alike: dict[tuple[int, bool], list[Replay]] = {}
        for replay in going:
            alike.setdefault((replay.ends[0] - replay.slot, replay.state is None), []).append(replay)
        for (length, _), group in alike.items():
            rows = torch.cat([hidden[:, replay.row : replay.row + length] for replay in group])
            states = [replay.state for replay in group if replay.state is not None]
            joined = tuple(torch.cat(parts) for parts in zip(*states, strict=True))
            out, after = mixer(rows, joined or None)
            for number, replay in enumerate(group):
                # A view would keep the whole group's states alive.
                state = tuple(part[number, None].clone() for part in after) if len(group) > 1 else after
                outputs[replay.row] = out[number]
                replay.state = state
                replay.row += length
                replay.slot = replay.ends.popleft()
                replay.made.setdefault(replay.slot, {})[layer] = state
    return torch.cat([outputs[row] for row in sorted(outputs)])[None]
