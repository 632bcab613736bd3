"""The work of a layer's matrix products."""

from __future__ import annotations

import math
from typing import Any

from chunkreuse.model.variants.quantised import unpacked_shape


def row_flops(layer: Any, config: Any) -> int:
    """For one row. A quantised weight counts as the matrix that it stands for."""
    total = 0
    for shape in map(unpacked_shape, layer.parameters()):
        if len(shape) == 2:
            total += 2 * math.prod(shape)
        elif len(shape) == 3:  # stacked experts, of which a row meets a few
            total += 2 * math.prod(shape[1:]) * getattr(config, "num_experts_per_tok", shape[0])
    return total
