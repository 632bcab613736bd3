"""One attention layer of one request, as a method's hooks see it."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from chunkreuse.engine.hooks.request import Request, kv_of
from chunkreuse.engine.hooks.window import within_window
from chunkreuse.engine.kv.slots import Slots, as_slots
from chunkreuse.engine.own_work import engine_work
from chunkreuse.errors import InputError
from chunkreuse.kernels.attention import Visible, with_sinks
from chunkreuse.kernels.rotation import Rope, Rotation
from chunkreuse.model.attention import causal_attention

WEIGHT_ROWS = 64
ROUNDING = 1e-5  # of a vector's length, in fp32

# By RoPE, slots, and whether it goes to position 0. The layers of a pass share those for one tensor of slots.
Rotations = dict[tuple[Rope, Tensor, bool], Rotation]


class Layer:
    """What `score`, `correct`, `attend` and a probe's `look` are given.

    `query`, `key` and `value` are fresh, with a row for each of `slots`: `[rows, heads, head_dim]`.

    `keys` and `values` are the request's, with a row for every token. In `score` and `correct` they are
    still the stored ones wherever a token has any. A hook that asks for them may change them, so the
    request then keeps a copy of the whole layer.
    """

    def __init__(
        self,
        request: Request,
        index: int,
        length: int,
        rows: Slots,
        fresh: tuple[Tensor, Tensor, Tensor],
        rotations: Rotations,
    ) -> None:
        self._request_kv = kv_of(request)
        self._dense = self._request_kv.dense(index)
        self._kv = self._dense[:, :length]  # for reading only
        self._length = length
        self._rows = rows.on(self._dense.device)
        self._rotations = rotations
        self._kernels = self._request_kv.runtime.kernels
        self._spec = self._request_kv.runtime.architecture.layers[index]
        self.request: Request = request
        self.index: int = index  # the layer's number, from 0
        self.slots: Tensor = self._rows.tensor  # the tokens that this layer is computing
        self.query, self.key, self.value = (_as_vectors(tensor, self._dense.device) for tensor in fresh)

    @property
    def keys(self) -> Tensor:
        return self._lend()[0, : self._length]

    @property
    def values(self) -> Tensor:
        return self._lend()[1, : self._length]

    def _lend(self) -> Tensor:
        self._request_kv.lent.add(self.index)
        return self._dense

    def key_deviation(self) -> Tensor:
        """Give each row's squared distance from its stored key."""
        return self._deviation(self.key, self._kv[0])

    def value_deviation(self) -> Tensor:
        """Give each row's squared distance from its stored value."""
        return self._deviation(self.value, self._kv[1])

    @engine_work()
    def _deviation(self, fresh: Tensor, stored: Tensor) -> Tensor:
        """Rounding counts as zero. It would rank the rows that match, in an order that a batch changes."""
        self._request_kv.meter.spend(3 * fresh.numel())
        squares = self._kernels.deviation(fresh, stored, self.slots)
        noise = ROUNDING * torch.linalg.vector_norm(fresh, dim=(1, 2), dtype=torch.float32)
        return squares.masked_fill_(squares < noise.square(), 0)

    def unturned(self, keys: Tensor, slots: Tensor) -> Tensor:
        """Rotate a key for each of `slots` back to position 0, in fp32."""
        return self.unrotate_(keys.clone(), as_slots(slots, self._length, "unturned"))

    def add(self, slots: Tensor, change: Tensor) -> None:
        """Add `[len(slots), 2, kv_heads, head_dim]`, with keys at position 0, to the request's KV."""
        self.add_(as_slots(slots, self._length, "add"), change.to(torch.float32, copy=True))

    @engine_work()
    def unrotate_(self, keys: Tensor, slots: Tensor) -> Tensor:
        """Do what `unturned` does with no copy. `keys` is overwritten."""
        rotation = self._rotation(slots, to_zero=True)
        self._request_kv.meter.spend(3 * keys.numel())
        return keys.float() if rotation is None else rotation.apply_(keys.float())

    @engine_work()
    def add_(self, slots: Tensor, change: Tensor) -> None:
        """Do what `add` does with no copy. `change` is in fp32, and is overwritten."""
        self._request_kv.meter.spend(5 * change.numel() // 2)
        self._kernels.scatter(self._lend(), slots, change, self._rotation(slots, to_zero=False))

    def _rotation(self, slots: Tensor, to_zero: bool) -> Rotation | None:
        if (rope := self._spec.rope) is None:
            return None
        key = rope, slots, to_zero
        if key not in self._rotations:
            placed = self.request.positions[slots]
            zero = torch.zeros_like(slots)
            self._rotations[key] = rope.between(placed, zero) if to_zero else rope.between(zero, placed)
        return self._rotations[key]

    @engine_work()
    def attention(self) -> Tensor:
        """Compute ordinary causal attention, `[rows, heads, head_dim]`."""
        spec = self._spec
        self._request_kv.meter.spend(self._rows.pairs(spec.window) * spec.pair_flops)
        keys, values = self._kv
        visible = self._rows.visible(spec.window)
        out, backend = causal_attention(self._kernels, spec, self.query, keys, values, visible)
        self._request_kv.meter.backends.add(backend)
        return out

    @engine_work()
    def partial_attention(
        self,
        among: Tensor | slice | None = None,
        *,
        rows: Tensor | None = None,
        temperature: float = 1.0,
        stop: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Compute attention over the slots `among`, and its log-sum-exp `[rows, heads]`.

        `rows` is a mask over `slots` that picks the rows which attend. `stop` replaces causality: a row then
        sees the slots before its stop. A learned sink counts in the part that holds the row's own slot, so
        parts that merge by log-sum-exp count it once. A sliding window goes by positions.
        """
        spec = self._spec
        picked = slice(None) if rows is None else rows
        attending = self.slots[picked]
        stop = attending + 1 if stop is None else stop[picked]
        slots = torch.arange(self._length, device=attending.device)
        sinks = spec.sinks
        if among is not None:
            slots = slots[among].sort().values
            if sinks is not None:
                sinks = torch.where(torch.isin(attending, slots)[:, None], sinks.to(slots.device), -torch.inf)
        if not isinstance(among, Tensor):  # a slice spares a copy
            kv = self._lend()[:, : self._length][:, among or slice(None)]
        else:
            kv = self._lend()[:, slots]
        attend = partial(self._attend, self.query[picked], kv, temperature)
        stop = torch.searchsorted(slots, stop)
        if spec.window and not self._request_kv.placement.consecutive:
            positions = self._positions()
            out, lse = within_window(attend, positions[attending], positions[slots], stop, spec.window)
        else:
            start = torch.searchsorted(slots, self._rows.visible(spec.window).start[picked])
            out, lse = attend(slice(None), slice(None), Visible(start, stop))
        return with_sinks(out, lse, sinks)

    def _positions(self) -> Tensor:
        """Give the position of every slot, the answer's too."""
        placement = self._request_kv.placement
        answer = placement.answer_positions(0, self._length - placement.length)
        return torch.cat([placement.position_tensor, self.slots.new_tensor(answer)])

    def _attend(
        self, query: Tensor, kv: Tensor, temperature: float, rows: slice, keys: slice, visible: Visible
    ) -> tuple[Tensor, Tensor]:
        spec = self._spec
        meter = self._request_kv.meter
        meter.spend((visible.stop - visible.start).clamp(min=0).sum() * spec.pair_flops)
        meter.backends.add(self._kernels.attention_name)
        softcap = spec.softcap and spec.softcap / temperature
        scale = spec.scale / temperature
        return self._kernels.attention(query[rows], kv[0, keys], kv[1, keys], visible, scale, softcap)

    @engine_work()
    def weights(self, slots: Tensor) -> Tensor:
        """Give the attention `[kv_heads, group, len(slots), tokens]` paid by a few of the layer's slots."""
        spec = self._spec
        length, kv_heads, _ = self._kv.shape[1:]
        slots = self._computed(slots)
        query = self.query[torch.searchsorted(self.slots, slots)].float() * spec.scale
        query = query.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)
        logits = query.flatten(1, 2) @ self._kv[0].permute(1, 2, 0).float()
        if spec.softcap is not None:
            logits = torch.tanh(logits / spec.softcap) * spec.softcap
        columns = torch.arange(length, device=slots.device)
        hidden = columns > slots[:, None]
        if spec.window:
            hidden |= columns <= slots[:, None] - spec.window
        self._request_kv.meter.spend(len(slots) * length * spec.pair_flops // 2)
        logits = logits.unflatten(1, (-1, len(slots))).add_(torch.where(hidden, -torch.inf, 0.0))
        if spec.sinks is not None:
            sinks = spec.sinks.to(logits.device).view(kv_heads, -1, 1, 1)
            return logits.sub_(torch.logaddexp(logits.logsumexp(-1, keepdim=True), sinks)).exp_()
        return torch.softmax(logits, -1, out=logits)

    @engine_work()
    def received(self, slots: Tensor) -> Tensor:
        """Give the attention `[kv_heads, tokens]` that each token gets, as a mean over slots and heads."""
        slots = self._computed(slots)
        sums = [self.weights(some).sum((1, 2)) for some in slots.split(WEIGHT_ROWS)]
        return torch.stack(sums).sum(0) / (len(slots) * self.query.shape[1] // self.key.shape[1])

    def _computed(self, slots: Tensor) -> Tensor:
        """Refuse a slot that has no query. That waits for the device, so views of known slots skip it."""
        slots = as_slots(slots, self._length, "weights")
        known = {each.untyped_storage().data_ptr() for each in (self.request.forced, self.slots)}
        if slots.untyped_storage().data_ptr() not in known and not torch.isin(slots, self.slots).all():
            raise InputError(f"layer {self.index} has no query for a slot that it is not computing")
        return slots


def _as_vectors(tensor: Tensor, device: torch.device) -> Tensor:
    """The kernels read each head's vector as contiguous."""
    return (tensor if tensor.stride(2) == 1 else tensor.contiguous()).to(device)
