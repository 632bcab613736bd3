"""A check to run on a method of your own, before you trust its numbers."""

from __future__ import annotations

import functools
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from chunkreuse.engine.cache.cache import Cache
from chunkreuse.engine.engine import Engine
from chunkreuse.engine.hooks.layer import Layer
from chunkreuse.engine.hooks.repair import Repair
from chunkreuse.engine.hooks.request import Request
from chunkreuse.engine.inspect import prompt_kv
from chunkreuse.engine.method import Method
from chunkreuse.engine.plan import Plan
from chunkreuse.engine.result import Result
from chunkreuse.errors import InputError, require_number
from chunkreuse.methods.served import Served
from chunkreuse.methods.trainable import Trainable
from chunkreuse.model import weights
from chunkreuse.model.architecture import relative_error
from chunkreuse.prompt import Chunk, Prompt, Text
from chunkreuse.prompt.text import common_length
from chunkreuse.store.config import StoreConfig

__all__ = ["check_method"]

TOLERANCE = 1e-4  # the largest relative error that counts as equal
LENGTHS = (9, 40, 33, 48, 7)  # leading text, three chunks, a question
VOCAB = 256
ANSWER = (5, 6, 7, 8)
NOISE = 0.05
# The share of a method's FLOPs that may go undeclared. Elementwise work weighs more in so small a model.
MOST_UNDECLARED = 0.1
T = TypeVar("T", bound=Trainable)
MIDDLE = 0.3  # a ratio that is also checked, since at 0 and 1 a faulty mask by row index is still causal
MOST_OVERSHOOT = 3  # with a larger `overshoot`, every stored token would fit the budget at that ratio


def check_method(method: Method) -> None:
    """Run the method on a small random Llama, and raise an AssertionError that lists its faults.

    The method must reuse something, be exact at ratio 1 if it has a `ratio`, let no token see a later one,
    and count what it computes. It must give the same result when a request is repeated, and so must its
    repairs while decoding. If the method is not `causal`, a token may see the rest of its own chunk.
    """
    if not isinstance(method, Method):
        raise InputError(f"a method is an instance of Method, such as CacheBlend(), not {method!r}")
    with tempfile.TemporaryDirectory() as folder:
        own = _own(method)
        if isinstance(own, Trainable):  # its trained weights are for another model
            method = _with(method, with_random_weights(own, _engine(), Path(folder, "random.safetensors")))
        _check(method)


def with_random_weights(method: T, engine: Engine, path: Path) -> T:
    """Write untrained parameters to `path`, and return a copy of the method that uses them.

    Noise is added, since many parameters start at values where they have no effect.
    """
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        learned = method.parameters(engine.runtime.trained.frozen)
        for parameter in learned.parameters():
            parameter.add_(NOISE * torch.randn_like(parameter))
    about = {"method": method.described, "model": {"name": "a random model"}}
    path.write_bytes(weights.encode(learned.state_dict(), about, engine.model, ()))
    return replace(method, weights=str(path))


def _own(method: Method) -> Method:
    """Return the method that a `Served` wraps, or else the method itself."""
    return method.method if isinstance(method, Served) else method


def _with(method: Method, own: Method) -> Method:
    """Return `own`, wrapped in `Served` as `method` is."""
    return replace(method, method=own) if isinstance(method, Served) else own


def _check(method: Method) -> None:
    engine = _engine()
    methods = [method]
    faults: list[str] = []
    own = _own(method)
    if is_dataclass(own) and "ratio" in {field.name for field in fields(own)}:
        methods.append(_with(method, replace(own, ratio=MIDDLE)))
        faults += _inexact(engine, _with(method, replace(own, ratio=1)))
    for one in methods:
        for check in _idle, _undeclared, _acausal, _miscounted, _unrepeatable, _misdecoded:
            faults += check(engine, one)
    if faults:
        raise AssertionError("\n- ".join([f"{method!r} does not conform:", *dict.fromkeys(faults)]))


class ByteTokenizer:
    """A minimal tokenizer, for methods that have an option that holds a text."""

    def encode(self, text: str, **options: object) -> list[int]:
        return list(text.encode())

    def decode(self, tokens: list[int], **options: object) -> str:
        """Ids past the bytes, which a model's vocabulary may have, wrap round."""
        return bytes(token % 256 for token in tokens).decode(errors="replace")


@functools.cache
def _engine() -> Engine:
    config = AutoConfig.for_model(
        "llama",
        vocab_size=VOCAB,
        hidden_size=48,
        intermediate_size=64,
        num_hidden_layers=6,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.15,  # so that context moves the logits far past the tolerance
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    return Engine(model, ByteTokenizer(), StoreConfig(device_gib=0.05))


def _ready(engine: Engine, method: Method, changed: int | None = None, start: int = 0) -> Prompt:
    """Warm three chunks, and give a request with the first two swapped.

    One span may be `changed`, from its token `start` on.
    """
    generator = torch.Generator().manual_seed(0)
    spans = [torch.randint(3, VOCAB - 1, (length,), generator=generator) for length in LENGTHS]
    if changed is not None:
        spans[changed][start:] += 1
    lead, a, b, c, question = (ids.tolist() for ids in spans)
    engine.store.clear()
    engine.reset()
    engine.warm(Prompt([Text(lead), Chunk(a), Chunk(b), Chunk(c)]), method)
    return Prompt([Text(lead), Chunk(b), Chunk(a), Chunk(c), Text(question)])


def _kv(result: Result, length: int) -> Tensor:
    return prompt_kv(result)[:, :, :length]


def _inexact(engine: Engine, method: Method) -> Iterator[str]:
    request = _ready(engine, method)
    ours = engine.force(engine.prefill(request, method), ANSWER)
    with torch.inference_mode():
        theirs = engine.model(torch.tensor([[*request.ids, *ANSWER[:-1]]])).logits[0, -len(ANSWER) :]
    error = relative_error(ours, theirs)
    if not error <= TOLERANCE:
        yield f"at ratio 1 its logits are {error:.2%} from full recomputation's"


def _idle(engine: Engine, method: Method) -> Iterator[str]:
    """Check that the method reuses something.

    The request repeats a warmed prompt, so even an exact method can reuse its chunks.
    """
    request = _ready(engine, method)
    engine.warm(Prompt(request.spans[:-1]), method)
    if method.reuses and not engine.plan(request, method).hits:
        yield (
            "it reuses nothing of a warmed prompt, so its KL would be perfect: store the KV in `warm`, "
            "or set `serves_history` if it stores only in `keep`"
        )


class _Watched(Method):
    """Wraps a method so that the engine counts its hooks' FLOPs, even if the method declares them."""

    declares_flops = False

    def __init__(self, method: Method) -> None:
        self.method = method

    def plan(self, prompt: Prompt, cache: Cache) -> Plan:
        return self.method.plan(prompt, cache)

    def repair(self, request: Request) -> Repair:
        return self.method.repair(request)


def _undeclared(engine: Engine, method: Method) -> Iterator[str]:
    if method.declares_flops:
        request = _ready(engine, method)
        declared, seen = (
            engine.prefill(request, one, keep=False).flops for one in (method, _Watched(method))
        )
        if seen - declared > MOST_UNDECLARED * seen:
            yield f"it sets declares_flops, and declares {declared:,} FLOPs where {seen:,} are seen"


class _Steady(_Watched):
    """Wraps a method so that every request selects the tokens that the first request did.

    The choice of tokens may depend on later text, but their KV may not.
    """

    def __init__(self, method: Method) -> None:
        super().__init__(method)
        self.first = Repair()
        self.served = False
        self.scores: dict[int, Tensor] = {}

    def repair(self, request: Request) -> Repair:
        repair = self.method.repair(request)
        if not self.served:
            self.first = repair
            self.served = True
        score = repair.score and self._replayed(repair.score)
        return replace(repair, slots=self.first.slots, budgets=self.first.budgets, score=score, retry=None)

    def _replayed(self, score: Callable[[Layer], Tensor]) -> Any:
        return lambda layer: self.scores.setdefault(layer.index, score(layer))


def _acausal(engine: Engine, method: Method) -> Iterator[str]:
    steady = _Steady(method)
    first = engine.prefill(_ready(engine, method), steady)
    changes = [(3, 0, "the last chunk"), (4, 0, "the question")]
    if method.causal:
        changes.append((3, LENGTHS[3] // 4, "the end of a chunk"))
    for changed, start, name in changes:
        other = engine.prefill(_ready(engine, method, changed, start), steady)
        shared = common_length(first.request.tokens, other.request.tokens)
        if not relative_error(_kv(other, shared), _kv(first, shared)) <= TOLERANCE:
            yield f"a token sees the future: changing {name} moves the KV of earlier tokens"


def _miscounted(engine: Engine, method: Method) -> Iterator[str]:
    request = _ready(engine, method)
    result = engine.prefill(request, method, keep=False)
    usage = result.usage
    plan = result.request.plan
    shown = result.request.tokens
    origin = range(len(request.ids)) if plan.origin is None else plan.origin
    pairs = zip(origin, shown, strict=False)
    if len(origin) != len(shown) or any(slot >= 0 and request.ids[slot] != token for slot, token in pairs):
        yield "the counts do not add up: the plan's origin does not map its tokens to the prompt's"
    if min(usage.reused, usage.recomputed, usage.new, usage.dropped) < 0 or usage.dropped > usage.reused:
        yield f"the counts do not add up: {usage}"
    stored = []
    for hit in plan.hits:
        start = max(hit.slot, len(request.leading)) if hit.exact else hit.slot
        stored.append(max(hit.slot + hit.length - start, 0))
    if getattr(_own(method), "count_leading", False):
        stored.append(len(request.leading))
    ratio = getattr(_own(method), "ratio", None)
    if ratio is not None and usage.recomputed > _allowed(_own(method), ratio, stored):
        yield f"the counts do not add up: ratio {ratio} recomputes {usage.recomputed} of {sum(stored)} tokens"
    full = engine.prefill(Prompt([Text(shown)]), Method())
    for hit in plan.hits:
        ours, theirs = (_kv(one, hit.slot + hit.length)[:, :, hit.slot :] for one in (result, full))
        if hit.exact and not plan.repaired_prefix and not relative_error(ours, theirs) <= TOLERANCE:
            yield f"the hit at slot {hit.slot} is marked exact, and differs from full recomputation"


def _allowed(method: Method, ratio: float, stored: list[int]) -> float:
    overshoot = getattr(method, "overshoot", None)
    if overshoot is None:  # sets that shrink by layer average the ratio only to within a token
        return math.ceil(ratio * sum(stored))
    require_number("overshoot", overshoot, 1, MOST_OVERSHOOT)
    return overshoot * sum(math.ceil(ratio * length) for length in stored)


def _unrepeatable(engine: Engine, method: Method) -> Iterator[str]:
    request = _ready(engine, method)
    held = engine.store.stats()["stored_bytes"]
    first, second = (engine.prefill(request, method, keep=False) for _ in range(2))
    if engine.store.stats()["stored_bytes"] != held:
        yield "it stores KV outside warm and keep, so a timed repeat would do less work"
    # A difference in `written` is ignored here, because the check above reports that fault.
    same_counts = first.usage == replace(second.usage, written=first.usage.written)
    if not same_counts or not relative_error(second.logits, first.logits) <= TOLERANCE:
        yield "the same request gives another result when repeated"


def _misdecoded(engine: Engine, method: Method) -> Iterator[str]:
    """Check that repairs while decoding are repeatable, and that their FLOPs are declared.

    In a job, one prefill is followed by several answers: the reference's, and then the method's own.
    """
    request = _ready(engine, method)
    result = engine.prefill(request, method, keep=False)
    if result.decoding is None:
        return
    first, second = (engine.force(result, ANSWER) for _ in range(2))
    if not relative_error(second, first) <= TOLERANCE:
        yield "a second answer from one prefill differs: keep the state of `decoding` inside its generator"
    if method.declares_flops:
        watched = engine.prefill(request, _Watched(method), keep=False)
        engine.force(watched, ANSWER)
        assert watched.decoding is not None
        declared = result.decoding.flops
        seen = watched.decoding.flops
        if seen - declared > MOST_UNDECLARED * seen:
            yield f"it sets declares_flops, and declares {declared:,} of the {seen:,} FLOPs in decoding"
