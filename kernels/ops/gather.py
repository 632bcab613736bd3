"""Copy one layer's KV from the pool into a request, rotating the keys on the way."""

import torch
from torch import Tensor

from chunkreuse.kernels.codec import Quantised, Stored
from chunkreuse.kernels.rotation import Rotation


def gather(pool: Stored, rows: Tensor, out: Tensor, rotation: Rotation | None) -> None:
    """Fill `out[:, :len(rows)]` with `pool[:, rows]`. Both are `[2, tokens, kv_heads, head_dim]`."""
    keys, values = out[:, : len(rows)]
    if isinstance(pool, Quantised):
        pool.decode(rows, out[:, : len(rows)])
    else:
        torch.index_select(pool[1], 0, rows, out=values)
        torch.index_select(pool[0], 0, rows, out=keys)
    if rotation is not None:
        rotation.apply_(keys)
