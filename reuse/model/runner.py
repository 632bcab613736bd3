"""One forward pass of the caller's model, with our attention and on packed rows."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from chunkreuse.errors import InputError
from chunkreuse.model.cpu.experts import install_experts
from chunkreuse.model.cpu.norms import install_norms
from chunkreuse.model.cpu.products import Products
from chunkreuse.model.driver import Driver
from chunkreuse.model.guards import HookGuard
from chunkreuse.model.placement import input_device
from chunkreuse.model.projection import Projection, skip_late_modules
from chunkreuse.model.shadow import shadow
from chunkreuse.model.variants.adapters import follow
from chunkreuse.model.variants.latent import OPTION, Expansion
from chunkreuse.model.variants.recurrent import Mixer, recurrent_layers

ATTENTION = "chunkreuse"  # the name under which transformers finds our attention


class ModelRunner:
    """Runs the stock forward, and lets a `Driver` choose each layer's rows and do its attention.

    Embeddings, RoPE, scales and the head stay the stock code's business. The runner works on copies of the
    caller's modules, so the caller's model is left as it was. A second copy computes only a layer's
    queries, keys and values, and has no head. A `fused` runner uses Triton kernels that give no gradients.
    """

    def __init__(self, model: Any, products: Products | None = None, fused: bool = False) -> None:
        AttentionInterface.register(ATTENTION, _attention)
        self.products = products or Products(model)
        self.hooks = HookGuard([])
        self._fused = fused
        self._driver: Driver | None = None
        self._extras: list[None] | None = None  # what follows the hidden states, if a layer gives a tuple
        self.model, layers = self._copy(model)
        self._headless, headless_layers = self._copy(model)
        self.layers = list(layers)
        self._projectors = list(headless_layers)
        for index in recurrent_layers(model.config):
            mixer = Mixer(layers[index], index)
            mixer.module.forward = partial(self._mix, mixer)
        skip_late_modules(self._headless, self._projectors, self.run)
        self._trees = [self.model, self._headless, *self._projectors]
        # A pass with no logits runs whole layers, and skips only what follows the last one.
        headless_layers._modules = layers._modules
        names = {module: name for tree in self._trees[::-1] for name, module in tree.named_modules()}
        self.hooks = HookGuard([(name, module) for module, name in names.items()])

    def run(self, driver: Driver, tokens: Tensor, positions: Tensor, logits: int) -> Tensor:
        """Give the logits of the last `logits` rows, which may be none. `tokens` may be embeddings."""
        self.hooks.notice_new()
        model = self.model if logits else self._headless
        inputs = {"inputs_embeds" if tokens.is_floating_point() else "input_ids": tokens[None]}
        with self.driving(driver):
            output = model(**inputs, position_ids=positions[None], use_cache=False, logits_to_keep=logits)
        self.hooks.check()
        return output.logits[0, -logits:].to(tokens.device).float()

    def project(self, index: int, hidden: Tensor, inputs: dict) -> tuple[Tensor, Tensor, Tensor]:
        """Compute a layer's queries, keys and values, and none of the work that follows them."""
        projection = Projection(index)
        with self.driving(projection):
            self._projectors[index].forward(hidden, **inputs)
        return projection.made

    def follow_adapters(self) -> None:
        """Take over the state that the caller's adapters have now."""
        for tree in self._trees:
            follow(tree)

    @contextmanager
    def driving(self, driver: Driver) -> Iterator[None]:
        """Send attention to `driver`. A layer that runs outside `run`, as in a backward pass, needs this."""
        outer = self._driver
        self._driver = driver
        try:
            yield
        finally:
            self._driver = outer

    def _copy(self, model: Any) -> tuple[Any, nn.ModuleList]:
        """Copy the model's modules, and route the copy's layers and attention through this runner."""
        tree = shadow(model, ATTENTION)
        self.products.install(tree)
        if self._fused:
            from chunkreuse.model.fusion import fuse  # it needs Triton, which not every platform has

            fuse(tree, input_device(model), lambda: self.hooks.active)
        install_norms(tree)
        install_experts(tree, self.products)
        for module in tree.modules():
            vars(module)["_chunkreuse_runner"] = self
            if not isinstance(module, nn.ModuleList):
                vars(module).update(module._modules)  # found without torch's slow `__getattr__`
            if (up := Expansion.within(module)) is not None:
                up.forward = Expansion(up, lambda: self.hooks.active)
                vars(module)["_chunkreuse_expansion"] = up.forward
        layers = _decoder_layers(tree)
        for index, layer in enumerate(layers):
            names = list(inspect.signature(layer.forward).parameters)[1:]  # of inputs that come by position
            layer.forward = partial(self._layer, index, layer.forward, names)
        return tree, layers

    def _layer(
        self, index: int, forward: Any, names: list[str], hidden: Tensor, *args: Any, **inputs: Any
    ) -> Any:
        assert self._driver is not None
        inputs |= zip(names[: len(args)], args, strict=True)
        hidden = self._driver.layer(index, partial(self._hidden_states, forward), hidden, inputs)
        return hidden if self._extras is None else (hidden, *self._extras)

    def _hidden_states(self, forward: Callable[..., Any], hidden: Tensor, **inputs: Any) -> Tensor:
        output = forward(hidden, **inputs)
        if isinstance(output, tuple):
            output, *self._extras = output
        if not isinstance(output, Tensor) or any(extra is not None for extra in self._extras or ()):
            raise InputError("its layers return more than hidden states, which cannot be cut to fewer rows")
        return output

    def _mix(self, mixer: Mixer, hidden_states: Tensor, **_: Any) -> Tensor:
        assert self._driver is not None
        return self._driver.mix(mixer, hidden_states)


def _decoder_layers(model: Any) -> nn.ModuleList:
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise InputError("it has no plain list of decoder layers")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    """Hand a stock layer's call for attention to the driver of the pass."""
    if attention_mask is not None:
        raise InputError("it builds an attention mask or bias of its own")
    rows = [tensor[0].transpose(0, 1) for tensor in (query, key, value)]
    if expansion := vars(module).get("_chunkreuse_expansion"):
        options["scaling"] = options.get("scaling") or query.shape[3] ** -0.5
        options[OPTION], *rows = expansion.absorb(*rows)
    return module._chunkreuse_runner._driver.attention(*rows, options).contiguous()[None], None
