"""From a model to a runtime that has passed the self-check."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from chunkreuse.engine.forward import passes
from chunkreuse.engine.forward.steps import answer_step
from chunkreuse.engine.graphs import Capture, CudaCapture, Graphs
from chunkreuse.engine.hooks.repair import Repair
from chunkreuse.engine.plan import Hit, Plan
from chunkreuse.engine.runtime import Runtime
from chunkreuse.errors import InputError
from chunkreuse.kernels import Kernels
from chunkreuse.model import architecture, selfcheck
from chunkreuse.model.loading import refusing
from chunkreuse.model.placement import input_device, is_dispatched, refuse_placement
from chunkreuse.model.runner import ModelRunner
from chunkreuse.model.variants.adapters import refuse_adapters
from chunkreuse.model.variants.quantised import prepare_quantised
from chunkreuse.prompt.detokenizer import require_plain_text
from chunkreuse.store.config import StoreConfig
from chunkreuse.store.store import Handle, Store


@torch.inference_mode()
def start(
    model: Any,
    tokenizer: Any,
    config: StoreConfig,
    kernels: str,
    make_companion: Callable[[Runtime, str | None], Any],
) -> Runtime:
    """Observe a model, make its store, and compare the engine's pass with the stock forward."""
    triton = _uses_triton(kernels, input_device(model))
    with refusing(model.config):
        architecture.refuse_by_config(model.config)
        if isinstance(tokenizer, PreTrainedTokenizerBase):
            require_plain_text(tokenizer, any_vocabulary=True)
        refuse_adapters(getattr(model, "peft_config", None))
        architecture.frequencies(model)
        refuse_placement(model)
        prepare_quantised(model)
        runner = ModelRunner(model, fused=triton and _is_on_one_gpu(model))
        found = architecture.observe(model, runner)
    store = Store(config, [layer.layout for layer in found.layers])
    runtime = Runtime(model, tokenizer, runner, found, Kernels.load(triton), store, make_companion)
    with refusing(model.config):
        if triton:
            selfcheck.check_kernels(runtime.kernels, found, store.codec)
        selfcheck.check_forward(model, found, partial(_two_passes, runtime))
        # A graph is captured on one device, with buffers of one shape and no place for recurrent states.
        if triton and not is_dispatched(model) and not found.hybrid and found.uniform:
            _start_graphs(runtime)
    return runtime


def _uses_triton(kernels: str, device: torch.device) -> bool:
    installed = find_spec("triton") is not None
    if kernels != "triton":
        return kernels == "auto" and installed and device.type == "cuda"
    if not installed:
        raise InputError("kernels=triton needs Triton, which is not installed")
    from triton import knobs

    if device.type != "cuda" and not knobs.runtime.interpret:
        raise InputError("kernels=triton needs a CUDA device, or TRITON_INTERPRET=1 for Triton's interpreter")
    return True


def _is_on_one_gpu(model: Any) -> bool:
    return input_device(model).type == "cuda" and not is_dispatched(model)


def _two_passes(runtime: Runtime, head: Sequence[int], tail: Sequence[int]) -> Tensor:
    """Give the logits after each of `tail`, from a pass that reads the first half of `head` in place."""
    tokens = tuple(head)
    half = max(1, len(head) // 2)
    first = passes.encode(runtime, tokens[:half], Plan())
    lent = Handle.private(tokens[:half], tuple(range(half)), first.layers(), first.states_at(half))
    kv = passes.encode(runtime, tokens, Plan([Hit(lent.entry, 0, half)]), lambda entry: lent)
    return passes.run([answer_step(kv, tail, 0, Repair())])[0]


def _start_graphs(runtime: Runtime) -> None:
    """Capture graphs on one request and replay them on another, so that anything which they froze shows."""
    runtime.graphs = graphs = Graphs(runtime.layouts[0].dtype, partial(_new_capture, runtime.device))
    if graphs.captures:
        graphs.checking = True
        for rows in 1, 4:
            _two_passes(runtime, [1, 2, 3], [4] * rows)
            _two_passes(runtime, [9, 8, 7, 6, 5], [3] * rows)
        graphs.checking = False


def _new_capture(device: torch.device) -> Capture | None:
    return CudaCapture(device) if device.type == "cuda" else None
