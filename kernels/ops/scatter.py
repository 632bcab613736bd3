"""Add a correction to some of a request's KV, rotating its keys on the way."""

from torch import Tensor

from chunkreuse.kernels.rotation import Rotation


def scatter(kv: Tensor, slots: Tensor, change: Tensor, rotation: Rotation | None) -> None:
    """`kv[:, slots] += change`, summed in fp32. The slots differ, and `change` is used up.

    `kv` is `[2, tokens, kv_heads, head_dim]`, and `change` is fp32 `[len(slots), 2, kv_heads, head_dim]`.
    """
    if rotation is not None:
        rotation.apply_(change[:, 0])
    for part, added in zip(kv, change.unbind(1), strict=True):
        part.index_copy_(0, slots, part.index_select(0, slots).add_(added))
