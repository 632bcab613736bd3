"""The model as a differentiable function of its KV, for trained methods. Its own weights get no gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from chunkreuse.errors import InputError
from chunkreuse.kernels.rotation import Rope, Rotation
from chunkreuse.model.architecture import Architecture, LayerSpec
from chunkreuse.model.attention import is_plain
from chunkreuse.model.placement import input_device, is_dispatched
from chunkreuse.model.runner import ModelRunner
from chunkreuse.model.shadow import shadow
from chunkreuse.model.variants.quantised import schemes

# Given a layer's index, its KV and the fresh rows' (both unrotated): the KV that the fresh rows go into.
Correct = Callable[[int, Tensor, Tensor], Tensor]
# Given a branch's number, at each layer in turn: its attention `[heads, rows, tokens]`, and the values.
Look = Callable[[int, Tensor, Tensor], None]


@dataclass(frozen=True)
class Output:
    kv: Tensor  # of the prompt, as attention saw it
    branches: list[Tensor]  # the KV of each
    logits: Tensor  # of the branches' rows, end to end


class Lora(nn.Module):
    """peft's LoRA on a copy of the model's modules. Only its own matrices are its parameters."""

    def __init__(self, tree: Any, rank: int, alpha: Any, targets: Sequence[str] | str, cpu_products) -> None:
        from peft import LoraConfig, inject_adapter_in_model  # takes seconds

        super().__init__()
        layers = tree.get_decoder()
        names = targets if isinstance(targets, str) else list(targets)
        try:
            inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=alpha, target_modules=names), layers)
        except ValueError as error:
            raise InputError(f"LoRA cannot be put on {names}: {error}") from None
        for name, weight in layers.named_parameters():
            if "lora_" in name:
                weight.data = weight.data.float()
                self.register_parameter(name.replace(".default.weight", "").replace(".", "_"), weight)
        self.stack = ModelRunner(tree, cpu_products)


class Frozen:
    """KV here is `[layers, 2, tokens, kv_heads, head_dim]` in fp32, with every key rotated to position 0."""

    def __init__(
        self, model: Any, architecture: Architecture, products: torch.dtype | None = None, cpu_products=None
    ) -> None:
        """`products` is for mixed precision. Linear layers get one copy in it, not one at each pass."""
        adapted = getattr(model, "peft_config", None)
        if architecture.hybrid or architecture.latent or is_dispatched(model) or schemes(model) or adapted:
            raise InputError(
                "trained methods need a model with plain keys and values at every layer, "
                "on one device, unquantised, and with any adapter merged"
            )
        self.architecture, self.device = architecture, input_device(model)
        self._tree = _detached(model, products)
        self._context: tuple[tuple[int, ...], Tensor] | None = None
        self._autocast = partial(torch.autocast, self.device.type, products, enabled=products is not None)
        with self._autocast(), torch.no_grad():
            self._stack = ModelRunner(self._tree, cpu_products)

    @property
    def embeddings(self) -> Tensor:
        return self._tree.get_input_embeddings().weight

    def embed(self, tokens: Sequence[int]) -> Tensor:
        return self._tree.get_input_embeddings()(torch.tensor(tokens, dtype=torch.long, device=self.device))

    def lora(self, rank: int, alpha: float, targets: Sequence[str] | str = "all-linear") -> Lora:
        with self._autocast(), torch.no_grad():
            return Lora(_detached(self._tree, None), rank, alpha, targets, self._stack.products)

    def blank(self, tokens: int) -> Tensor:
        shape = self.architecture.kv_heads, self.architecture.head_dim
        return torch.zeros(len(self.architecture.layers), 2, tokens, *shape, device=self.device)

    def context(self, tokens: tuple[int, ...]) -> Tensor:
        """The KV of some tokens at the start of a prompt."""
        if self._context is None or self._context[0] != tokens:
            with torch.no_grad():
                self._context = tokens, self.write([self.embed(tokens)])[0] if tokens else self.blank(0)
        return self._context[1]

    def write(
        self, chunks: Sequence[Tensor], after: Tensor | None = None, lora: Lora | None = None
    ) -> list[Tensor]:
        """The KV of each chunk's embeddings, encoded alone or right `after` some KV."""
        return self.run(self.blank(0) if after is None else after, chunks, lora=lora, logits=False).branches

    def run(
        self,
        kv: Tensor,
        branches: Sequence[Tensor],
        fresh: tuple[Tensor, Tensor] | None = None,
        *,
        correct: Correct | None = None,
        look: Look | None = None,
        lora: Lora | None = None,
        logits: bool = True,
    ) -> Output:
        """Each of `branches`, as embeddings, goes on from a prompt that has `kv` at consecutive positions.

        `fresh` has the slots of the prompt that are computed again, and their embeddings.
        """
        length = kv.shape[2]
        slots, inputs = fresh or (torch.zeros(0, dtype=torch.long, device=self.device), self.embed(()))
        own = [length + torch.arange(len(branch), device=self.device) for branch in branches]
        driver = _Pass(self.architecture.layers, kv, slots, own, correct, look)
        inputs = torch.cat([inputs, *(branch.to(inputs.dtype) for branch in branches)])
        rows = sum(map(len, own)) if logits else 0
        with self._autocast():
            found = (lora.stack if lora else self._stack).run(driver, inputs, driver.positions, rows)
        made = torch.stack(driver.made).split([len(slots), *map(len, own)], 2)
        return Output(torch.stack(driver.seen) if len(slots) else kv, list(made[1:]), found)

    def placed(self, kv: Tensor) -> list[Tensor]:
        """Each layer, with its keys at positions from 0, as the store holds a chunk."""
        positions = torch.arange(kv.shape[2], device=kv.device)
        layers = zip(self.architecture.layers, kv, strict=True)
        return [
            rotated(layer, spec.rope.between(0 * positions, positions) if spec.rope else None)
            for spec, layer in layers
        ]


class _Pass:
    def __init__(
        self,
        specs: Sequence[LayerSpec],
        kv: Tensor,
        slots: Tensor,
        own: list[Tensor],
        correct: Correct | None,
        look: Look | None,
    ) -> None:
        self._specs, self._kv, self._slots, self._own = specs, kv.unbind(), slots, own
        self._correct, self._look = correct, look
        self._every, self.positions = torch.arange(kv.shape[2], device=kv.device), torch.cat([slots, *own])
        ropes = {spec.rope for spec in specs if spec.rope}
        self._forth: dict[Rope | None, Rotation] = {
            rope: rope.between(0 * self._every, self._every) for rope in ropes
        }
        self._back: dict[Rope | None, Rotation] = {
            rope: rope.between(self.positions, 0 * self.positions) for rope in ropes
        }
        self.made: list[Tensor] = []
        self.seen: list[Tensor] = []

    def layer(self, index: int, forward: Callable[..., Tensor], hidden: Tensor, inputs: dict) -> Tensor:
        return forward(hidden, **inputs)

    def mix(self, mixer: Any, hidden: Tensor) -> Tensor:
        raise AssertionError("a hybrid model is refused")

    def attention(self, query: Tensor, key: Tensor, value: Tensor, options: dict) -> Tensor:
        with torch.autocast(query.device.type, enabled=False):  # the hooks work in fp32
            return self._attention(query.to(value.dtype), key, value)

    def _attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        index, count = len(self.made), len(self._slots)
        spec, kv, fresh = self._specs[index], self._kv[index], torch.stack([key.float(), value.float()])
        self.made.append(rotated(fresh, self._back.get(spec.rope)))
        if count:
            if self._correct:
                kv = self._correct(index, kv, self.made[-1][:, :count])
            self.seen.append(kv := kv.index_copy(1, self._slots, self.made[-1][:, :count]))
        kv = rotated(kv, self._forth.get(spec.rope))
        outs = [_attend(spec, query[:count], kv, self._slots)] if count else []
        ends = accumulate(map(len, self._own), initial=count)
        for branch, (start, end) in enumerate(pairwise(ends)):
            whole = torch.cat([kv, fresh[:, start:end]], 1)
            look = partial(self._look, branch) if self._look else None
            outs.append(_attend(spec, query[start:end], whole, self._own[branch], look))
        return torch.cat(outs).to(value.dtype)


def rotated(kv: Tensor, rotation: Rotation | None) -> Tensor:
    """One layer's `[2, tokens, kv_heads, head_dim]`, as a new tensor."""
    return kv if rotation is None else torch.stack([rotation.apply(kv[0]), kv[1]])


def _attend(
    spec: LayerSpec,
    query: Tensor,
    kv: Tensor,
    slots: Tensor,
    look: Callable[[Tensor, Tensor], None] | None = None,
) -> Tensor:
    """`query` has a row for each of `slots`."""
    (keys, values), length = kv.to(query.dtype).transpose(1, 2), kv.shape[1]
    if len(slots) == length and is_plain(spec, length) and not look:
        query, keys, values = query.transpose(0, 1)[None], keys[None], values[None]
        out = scaled_dot_product_attention(
            query, keys, values, is_causal=True, scale=spec.scale, enable_gqa=True
        )
        return out[0].transpose(0, 1)
    # With a mask, plain products take half the time of SDPA's backward pass on a CPU.
    grouped = (query * spec.scale).transpose(0, 1).reshape(len(keys), -1, query.shape[2])
    logits = (grouped @ keys.mT).view(-1, len(slots), length)
    logits = torch.tanh(logits / spec.softcap) * spec.softcap if spec.softcap else logits
    back = slots[:, None] - torch.arange(length, device=slots.device)
    logits = logits + torch.where((back >= 0) & (back < (spec.window or length)), 0, -torch.inf).to(
        logits.dtype
    )
    if spec.sinks is not None:
        logits = torch.cat([logits, spec.sinks.to(logits.dtype)[:, None, None].expand(-1, len(slots), 1)], 2)
    weights = logits.softmax(-1)[..., :length]
    if look:
        look(weights.detach(), kv[1].detach())
    return (
        (weights.reshape(len(keys), -1, length) @ values)
        .view(-1, len(slots), values.shape[2])
        .transpose(0, 1)
    )


def _detached(model: Any, products: torch.dtype | None) -> Any:
    """peft and autograd would otherwise mark the caller's own weights."""
    tree = shadow(model, model.config._attn_implementation)
    for module in tree.modules():
        dtype = products if isinstance(module, nn.Linear) else None
        module._parameters = {
            name: None if weight is None else nn.Parameter(weight.detach().to(dtype or weight.dtype), False)
            for name, weight in module._parameters.items()
        }
    return tree
