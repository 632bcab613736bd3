"""A packed batch as one table of integers, which drives the paged kernels.

header   for each layer: where its items, pairs, rows and sources are, and how many items it has
item     source, where its page numbers are or -1, first token, and a range of (pair, head of the group)
pair     row, shift, start, stop, the bit at which its hidden marks are or -1, its place among the outputs
row      its first output, its number of outputs, the source of its own rows, its place there or -1
source   the addresses of its keys and of its values, and those of their scales or 0
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from chunkreuse.kernels.attention_triton import MIN_SPLIT_KEYS, TARGET_PROGRAMS, blocks
from chunkreuse.kernels.codec import Quantised, Stored
from chunkreuse.kernels.runs import AttentionSpec, Reader, RunTable, attending, groups, tables

HEADER, ITEM, PAIR, ROW, SOURCE = (tl.constexpr(width) for width in (5, 5, 6, 4, 4))


def block_sizes(folded_rows: int, like: Tensor) -> dict[str, int]:
    """Return the paged kernel's block sizes, for keys that about so many (row, head of the group) read."""
    sizes = blocks(folded_rows, like.shape[3], like.itemsize)
    if sizes["BLOCK_ROWS"] < 64:
        return sizes | {"num_stages": min(sizes["num_stages"], 2)}
    # A key's address is itself loaded, so fetching it ahead takes more stages.
    return sizes | {"BLOCK_KEYS": 32, "num_stages": 5}


def _readers_of_a_key(table: RunTable) -> float:
    """Return the number of rows that read a key, on average over the keys."""
    lengths = table.stop - table.start
    return lengths.sum() / max(1, (lengths / np.bincount(table.part)[table.part]).sum())


class Packed:
    """The table for a batch that is padded to `rows`. The module's docstring gives its format."""

    def __init__(
        self, readers: Sequence[Reader], layers: Sequence[AttentionSpec], heads: int, rows: int
    ) -> None:
        like = next(iter(attending(readers).values()))
        self._rows = rows
        self._kv_heads = like.shape[2]
        self._group = heads // like.shape[2]
        by_layer = tables(readers, layers)
        # Many requests that share no KV need small blocks, as one request does.
        sharing = _readers_of_a_key(by_layer[next(iter(attending(readers)))])
        self.block_rows = block_sizes(round(sharing * self._group), like)["BLOCK_ROWS"]
        self.outputs = 0  # the most that any layer has
        self.items = 0  # the most that any layer has
        self._size = 0
        self._chunks: list[np.ndarray] = []
        header = np.empty((len(layers), HEADER.value), np.int64)
        self._put(header)
        entries = dict.fromkeys(run.pages for reader in readers for run in reader.runs)
        self._pages = {pages: self._put(np.array(pages.numbers, np.int64)) for pages in entries}
        stored = {id(pages.kv): pages.kv for pages in entries}
        self._sources = {name: len(readers) + number for number, name in enumerate(stored)}
        places = {table: self._lay_out(table) for table in dict.fromkeys(by_layer)}
        header[:, [0, 1, 2, 4]] = [places[table] for table in by_layer]
        sources = zip(*(reader.own for reader in readers), *stored.values(), strict=True)
        addresses = np.array([list(map(_addresses, layer)) for layer in sources])
        header[:, 3] = self._put(addresses) + np.arange(len(layers)) * addresses[0].size
        self.words = torch.from_numpy(np.concatenate([chunk.ravel() for chunk in self._chunks]))

    def _put(self, words: np.ndarray) -> int:
        self._chunks.append(words)
        self._size += words.size
        return self._size - words.size

    def _lay_out(self, table: RunTable) -> tuple[int, int, int, int]:
        share, (part, row, shift, start, stop, hides) = self._split(table)
        hidden = np.pad(table.hidden, (0, 64 + -len(table.hidden) % 64))
        marks = 64 * self._put(np.packbits(hidden, bitorder="little").view(np.int64))
        place = np.argsort(np.argsort(row, kind="stable"))
        pairs = np.stack([row, shift, start, stop, np.where(hides < 0, -1, hides + marks), place], 1)
        items = []
        for a, b in groups(share):
            pages, first = table.parts[part[a]]
            if pages is None:
                keys = first, -1, 0
            else:
                keys = self._sources[id(pages.kv)], self._pages[pages], first
            end = b * self._group
            items += [
                (*keys, at, min(at + self.block_rows, end))
                for at in range(a * self._group, end, self.block_rows)
            ]
        rows = np.zeros((self._rows, ROW.value), np.int64)
        rows[:, 1] = np.bincount(row, minlength=self._rows)
        rows[:, 3] = -1
        rows[:, 0] = np.cumsum(rows[:, 1]) - rows[:, 1]
        owners = np.repeat(np.arange(len(table.counts)), table.counts)
        rows[: len(owners), 2:] = np.stack([owners, table.targets], 1)
        self.outputs = max(self.outputs, len(row))
        self.items = max(self.items, len(items))
        return self._put(np.array(items, np.int64)), self._put(pairs), self._put(rows), len(items)

    def _split(self, table: RunTable) -> tuple[np.ndarray, np.ndarray]:
        """Cut long parts into shares of keys, so that enough programs run.

        Return the id of each pair's share, and the pairs, both in the order of those ids.
        """
        readers = np.bincount(table.part)[table.part]
        work = ((table.stop - table.start) * -(-readers * self._group // self.block_rows) / readers).sum()
        size = max(MIN_SPLIT_KEYS, triton.next_power_of_2(int(work) * self._kv_heads // TARGET_PROGRAMS))
        low = table.start // size
        counts = (table.stop - 1) // size - low + 1
        pairs = table.pairs.repeat(counts, 1)
        index = np.arange(counts.sum()) + (low - np.cumsum(counts) + counts).repeat(counts)
        pairs[3:5] = pairs[3:5].clip(index * size, (index + 1) * size)
        share = pairs[0] << 32 | index
        order = np.argsort(share, kind="stable")
        return share[order], pairs[:, order]


def _addresses(kv: Stored) -> tuple[int, ...]:
    if isinstance(kv, Quantised):
        return tuple(tensors[part].data_ptr() for tensors in (kv.codes, kv.scales) for part in (0, -1))
    return kv.data_ptr(), kv.data_ptr() + kv.stride(0) * kv.itemsize, 0, 0
