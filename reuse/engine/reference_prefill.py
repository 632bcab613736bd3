"""The full prefill that speed-ups are measured against."""

from __future__ import annotations

from typing import NamedTuple

from chunkreuse.clock import now_ms
from chunkreuse.engine.forward import passes
from chunkreuse.engine.forward.steps import prefill_step
from chunkreuse.engine.hooks.repair import Repair
from chunkreuse.engine.kv.request_kv import RequestKV
from chunkreuse.engine.meter import Meter
from chunkreuse.engine.plan import Plan
from chunkreuse.engine.runtime import Runtime
from chunkreuse.model.reference import stock_prefill
from chunkreuse.prompt import Tokens


class Timing(NamedTuple):
    ms: float
    attention: str  # the back ends that ran
    replayed: bool


class ReferencePrefill:
    """The quickest way that we have to compute a whole prompt, so that a speed-up shows reuse alone.

    That is the engine's own pass, with its matrix products, attention and graphs, and with no store.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def time(self, ids: Tokens) -> Timing:
        """Time a full prefill. Where the engine has only torch's products, stock transformers competes."""
        timings = [self.time_engine(ids)]
        if not self._runtime.runner.products.in_use:
            timings.append(self.time_stock(ids))
        return min(timings)

    def time_engine(self, ids: Tokens) -> Timing:
        runtime = self._runtime

        def work() -> Timing:
            start = now_ms(runtime.devices)
            kv = RequestKV(runtime, ids, Plan(), runtime.store.handle, Meter(runtime.devices))
            passes.run([prefill_step(kv, Repair())])
            return Timing(now_ms(runtime.devices) - start, kv.meter.attention, kv.meter.replayed)

        return runtime.exclusive(work)

    def time_stock(self, ids: Tokens) -> Timing:
        runtime = self._runtime
        start = now_ms(runtime.devices)
        _output = stock_prefill(runtime.model, ids)  # freed off the clock
        return Timing(
            now_ms(runtime.devices) - start, f"stock {runtime.model.config._attn_implementation}", False
        )
