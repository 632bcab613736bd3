"""The caller's model, run with our attention and on fewer rows, and left as it was."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from chunkreuse.errors import InputError
from chunkreuse.model.adapters import follow
from chunkreuse.model.hooks import HookGuard
from chunkreuse.model.latent import OPTION, Expansion, Latent
from chunkreuse.model.placement import input_device
from chunkreuse.model.recurrent import Mixer, recurrent_layers
from chunkreuse.model.shadow import is_plain_linear, shadow

ATTENTION = "chunkreuse"
FEW_ROWS = range(4, 49)


class Driver(Protocol):
    def layer(self, index: int, forward: Callable[..., Tensor], hidden: Tensor, inputs: dict) -> Tensor:
        """Run one stock decoder layer on `[1, rows, hidden]`."""

    def attention(self, query: Tensor, key: Tensor, value: Tensor, options: dict) -> Tensor:
        """All are `[rows, heads, head_dim]`, with RoPE applied.

        With latent attention they are those of the shared head, and the output is `emitted`.
        """

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """Run a recurrent layer's mixer on `[1, rows, hidden]`."""


class Stack:
    """Embeddings, RoPE, norms, scales and the head all stay the stock forward's business.

    A second tree skips all that follows attention in a layer, and all that follows the last layer.
    """

    def __init__(self, model: Any) -> None:
        AttentionInterface.register(ATTENTION, _attention)
        self._driver: Driver | None = None
        self.hooks = HookGuard([])
        self._in_tuple, self._extras = False, list[None]()  # how the stock layers return their hidden states
        self.model, layers = self._tree(model)
        self._headless, short = self._tree(model)
        self.layers, self._projectors = list(layers), list(short)
        for tree in layers, short:
            for index, layer in enumerate(tree):
                layer.forward = partial(self._layer, index, layer.forward)
        for index in recurrent_layers(model.config):
            mixer = Mixer(layers[index], index)
            mixer.module.forward = partial(self._mix, mixer)
        self._skip_late_modules()
        self._trees = [self.model, self._headless, *self._projectors]
        short._modules = layers._modules
        named = {module: name for tree in self._trees[::-1] for name, module in tree.named_modules()}
        self.hooks = HookGuard([(name, module) for module, name in named.items()])

    def follow_adapters(self) -> None:
        for tree in self._trees:
            follow(tree)

    def run(self, driver: Driver, tokens: Tensor, positions: Tensor, logits: int) -> Tensor:
        """The logits of the last `logits` rows, of which there may be none. `tokens` may be embeddings."""
        model = self.model if logits else self._headless
        inputs = {"inputs_embeds" if tokens.is_floating_point() else "input_ids": tokens[None]}
        with self.driving(driver):
            output = model(**inputs, position_ids=positions[None], use_cache=False, logits_to_keep=logits)
        self.hooks.check()
        return output.logits[0, -logits:].to(tokens.device, torch.float32)

    def project(self, index: int, hidden: Tensor, inputs: dict) -> tuple[Tensor, Tensor, Tensor]:
        """A layer's queries, keys and values, with none of the work that follows them."""
        projection = _Projection(index)
        with self.driving(projection):
            self._projectors[index].forward(hidden, **inputs)
        return projection.made

    @contextmanager
    def driving(self, driver: Driver) -> Iterator[None]:
        """Send attention to `driver`. A layer that runs outside `run`, as in a backward pass, needs this."""
        outer, self._driver = self._driver, driver
        try:
            yield
        finally:
            self._driver = outer

    def _tree(self, model: Any) -> tuple[Any, nn.ModuleList]:
        tree = shadow(model, ATTENTION)
        latent = [module for module in tree.modules() if Expansion.within(module) is not None]
        # DeepSeek-V2 views these outputs as complex numbers, so they cannot be left transposed.
        stock = {child for module in latent for child in module.children()}
        for module in tree.modules():
            vars(module)["_chunkreuse_stack"] = self
            if is_plain_linear(module) and module not in stock:
                vars(module)["forward"] = partial(_linear, module, module.forward)
        for module in latent:
            up = Expansion.within(module)
            up.forward = vars(module)["_chunkreuse_expansion"] = Expansion(up, lambda: self.hooks.active)
        count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
        lists = (m for m in tree.get_decoder().modules() if isinstance(m, nn.ModuleList))
        layers = next((modules for modules in lists if len(modules) == count), None)
        if layers is None:
            raise InputError("it has no plain list of decoder layers")
        return tree, layers

    def _skip_late_modules(self) -> None:
        """Which modules come late is seen in one pass, since each family names its own."""
        watcher, early, late = _Projection(len(self.layers) - 1), set(), {}

        def watched(module: nn.Module, forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
            is_late = watcher.attended and args and isinstance(args[0], Tensor)
            output = forward(*args, **options)
            if is_late:
                late[module] = partial(_zeros, output)
            else:
                early.add(module)
            return output

        forwards = {module: module.forward for module in self._headless.modules()}
        for module, forward in forwards.items():
            if module not in self._projectors:
                module.forward = partial(watched, module, forward)
        tokens = torch.zeros(2, dtype=torch.long, device=input_device(self.model))
        self.run(watcher, tokens, torch.arange(2, device=tokens.device), 0)
        for module, forward in forwards.items():
            module.forward = forward
            if module in late and module not in early:
                vars(module).update(forward=late[module], _forward_hooks={}, _forward_pre_hooks={})

    def _layer(self, index: int, forward: Any, hidden: Tensor, *args: Any, **inputs: Any) -> Any:
        assert self._driver is not None
        if args:
            raise InputError("its layers take unnamed inputs, which cannot be cut to the rows computed")

        def hidden_states(hidden: Tensor, **inputs: Any) -> Tensor:
            output = forward(hidden, **inputs)
            first, *self._extras = output if isinstance(output, tuple) else [output]
            if not isinstance(first, Tensor) or any(extra is not None for extra in self._extras):
                raise InputError(
                    "its layers return more than hidden states, which cannot be cut to fewer rows"
                )
            self._in_tuple = isinstance(output, tuple)
            return first

        hidden = self._driver.layer(index, hidden_states, hidden, inputs)
        return (hidden, *self._extras) if self._in_tuple else hidden

    def _mix(self, mixer: Mixer, hidden_states: Tensor, **_: Any) -> Tensor:
        assert self._driver is not None
        return self._driver.mix(mixer, hidden_states)


class _Projection:
    """Notes what reaches attention, and attends to nothing."""

    def __init__(self, last: int) -> None:
        self.attended = False  # from attention to the end of its layer, and after the last layer
        self._last = last

    def layer(self, index: int, forward: Callable[..., Tensor], hidden: Tensor, inputs: dict) -> Tensor:
        hidden = forward(hidden, **inputs)
        self.attended = index == self._last
        return hidden

    def attention(self, query: Tensor, key: Tensor, value: Tensor, options: dict) -> Tensor:
        self.attended, self.made = True, (query, key, value)
        latent = Latent.of(options)
        return value.new_zeros(*query.shape[:2], latent.to_values.shape[1] if latent else value.shape[2])

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        return hidden


def _zeros(example: Any, x: Tensor, *args: Any, **options: Any) -> Any:
    """What a skipped module gives: its usual output, for the rows of `x`."""
    if isinstance(example, tuple):
        return tuple(_zeros(part, x) for part in example)
    return example.new_zeros(*x.shape[:-1], example.shape[-1]) if isinstance(example, Tensor) else example


def _linear(module: nn.Linear, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """For a question's worth of rows, MKL is twice as quick with the weight on the left.

    The output stays transposed in memory, which is how the next product wants it. oneDNN was slower.
    """
    if x.numel() // module.in_features not in FEW_ROWS:
        return forward(x)
    out = (module.weight @ x.reshape(-1, x.shape[-1]).T).T.view(*x.shape[:-1], -1)
    return out if module.bias is None else out.add_(module.bias)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise InputError("it builds an attention mask or bias of its own")
    rows = [tensor[0].transpose(0, 1) for tensor in (query, key, value)]
    if expansion := vars(module).get("_chunkreuse_expansion"):
        options["scaling"] = options.get("scaling") or query.shape[3] ** -0.5
        options[OPTION], *rows = expansion.absorb(*rows)
    return module._chunkreuse_stack._driver.attention(*rows, options).contiguous()[None], None


def cut_inputs(inputs: dict, rows: Tensor) -> dict:
    """A layer's inputs for some of its rows. Multimodal RoPE has one more axis in front."""

    def cut(value: Any, axis: int = -2) -> Any:
        if isinstance(value, tuple):
            return tuple(map(cut, value))
        if isinstance(value, Tensor) and value.ndim > -axis:
            return value.index_select(axis, rows.to(value.device))
        return value

    return {name: cut(value, -1 if name == "position_ids" else -2) for name, value in inputs.items()}
