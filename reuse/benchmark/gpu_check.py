"""What `scripts/gpu_check.py` runs: every GPU path for correctness, then the speed targets."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch

from chunkreuse import Engine, StoreConfig
from chunkreuse.baselines import Full
from chunkreuse.benchmark import CASES, tables, throughput
from chunkreuse.benchmark.cases import Shape, build_cases
from chunkreuse.benchmark.engine_checks import FAMILIES, family_rows, tier_rows, two_device_rows
from chunkreuse.benchmark.kernels import RandomLayer, check_row, error_rows, speed_rows
from chunkreuse.benchmark.method_checks import METHODS, method_rows
from chunkreuse.benchmark.models import load_engine
from chunkreuse.benchmark.speed import decode_row, prefill_rows
from chunkreuse.experiment.environment import environment
from chunkreuse.methods import CacheBlend
from chunkreuse.metrics.timing import Row

# Speed-ups on an H100, each over the reference that its row names.
TARGETS = {
    "gather": 0.8,
    "attention": 2.0,
    "paged": 0.7,
    "cacheblend": 5.0,
    "prompt_cache": 25.0,
    "reposition": 25.0,
    "prefix": 25.0,
    "pie": 25.0,
    "request rate": 4.0,
    "decode": 1.0,
}
CHECKS: tables.Columns = {
    "check": lambda row: row["check"],
    "setting": lambda row: row["setting"],
    "relative error": lambda row: f"{row['error']:.1e}",
    "tolerance": lambda row: f"{row['tolerance']:.0e}",
    "result": lambda row: "ok" if row["ok"] else "FAILED",
}
GOALS: tables.Columns = {
    "case": lambda row: row["case"],
    "against": lambda row: row.get("against", "stock transformers"),
    "speed-up": tables.spread("speedup"),
    "target": lambda row: f"{TARGETS[row['case']]:g}",
    "result": lambda row: "met" if row["speedup"]["median"] >= TARGETS[row["case"]] else "missed",
}


def run(tiny: bool, repeats: int) -> Row:
    """Nothing is timed unless every check passes."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model, shape = ("random:tiny", Shape(2, 16, 3)) if tiny else ("random:llama-3.1-8b", Shape(16))
    # The interpreter's bf16 arithmetic is wrong.
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    layer = RandomLayer(48, 2, 1, 16, dtype, device) if tiny else RandomLayer(8192, 32, 8, 128, dtype, device)
    report = {"model": model, "dtype": str(dtype).removeprefix("torch."), **environment(str(device))}
    tables.show_setting(model, report["dtype"], report)
    if device.type != "cuda":
        print("No GPU: the kernels run in Triton's interpreter, and no time below says anything about a GPU.")

    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    report |= check(layer, tiny, gpus)
    if not report["passed"]:
        return report

    report["kernels"] = speed_rows(layer, repeats)
    engine = load_engine(model, None, device.type, StoreConfig())
    request = shape.request(engine)
    report["prefill"] = prefill_rows(engine, request, build_cases(request, CASES, [0.15]), repeats)
    tables.show_prefill(report["prefill"])
    report["decode"] = [decode_row(engine, request, 3 if tiny else 32, repeats) | {"case": "decode"}]
    tables.show("Time for each token after the first", report["decode"], tables.DECODE)
    if not tiny:
        report["graphs"] = bool(engine.runtime.graphs and engine.runtime.graphs.working)
        print(f"\nCUDA graphs are {'on' if report['graphs'] else 'OFF'}.")
        report["rate"] = [_rate_row(engine, shape)]
        measured = [*report["kernels"], *report["prefill"], *report["decode"], *report["rate"]]
        tables.show("Targets, set for an H100", [row for row in measured if row["case"] in TARGETS], GOALS)
    return report


def check(layer: RandomLayer, tiny: bool, gpus: Sequence[torch.device]) -> Row:
    """The first of `gpus` is the current one."""
    shape, device = Shape(2, 16, 3) if tiny else Shape(5, 203), layer.device
    odd = layer if tiny else replace(layer, tokens=1013, heads=9, kv_heads=3, dim=80)
    heads, dim, rotary = (2, 40, 8) if tiny else (128, 576, 64)  # DeepSeek-V3's
    latent = replace(odd, heads=heads, kv_heads=1, dim=dim, rotary=rotary)
    layers = [replace(each, dtype=d) for each in (layer, odd) for d in (torch.float16, layer.dtype)]
    groups: dict[str, Callable[[], Iterable[Row]]] = {
        **{f"kernels in {each.setting}": partial(error_rows, each) for each in (*layers, latent)},
        "engine": partial(tier_rows, device, shape),
        **{family: partial(family_rows, family, device, shape) for family in FAMILIES},
    }
    skipped = []
    if not gpus:
        skipped.append("each method against the CPU, since this machine has no GPU")
    else:
        for name in METHODS:
            if name == "SemPIC" and not find_spec("peft"):
                skipped.append("SemPIC, since peft is not installed")
            else:
                groups[name] = partial(method_rows, name, gpus[0])
    if len(gpus) < 2:
        skipped.append(f"two devices, since this machine has {'one GPU' if gpus else 'no GPU'}")
    else:
        groups[f"kernels on {gpus[1]}"] = partial(error_rows, replace(odd, device=gpus[1]))
        if find_spec("accelerate"):
            groups["two devices"] = partial(two_device_rows, gpus[0], gpus[1], shape)
        else:
            skipped.append("a model on two devices, since accelerate is not installed")
    checks = [row for name, rows in groups.items() for row in _guarded(name, rows)]
    tables.show("Kernels against their references, and the engine's logits", checks, CHECKS)
    for reason in skipped:
        print(f"\nNOT CHECKED: {reason}.")
    return {"checks": checks, "skipped": skipped, "passed": all(row["ok"] for row in checks)}


def _guarded(name: str, rows: Callable[[], Iterable[Row]]) -> Iterator[Row]:
    """A kernel that does not compile fails its group, and one run still shows all the rest."""
    try:
        yield from rows()
    except Exception as error:
        traceback.print_exc()
        reason = str(error).strip().partition("\n")[0]
        yield check_row(name, f"{type(error).__name__}: {reason}", math.inf, 0)


def _rate_row(engine: Engine, shape: Shape, requests: int = 40, deadline_ms: float = 1000) -> Row:
    traffic, rates = throughput.Traffic.draw(engine, shape, 4 * shape.chunks, requests, 8), {}
    for name, method in ("full", Full()), ("cacheblend", CacheBlend()):
        throughput.rehearse(engine, traffic, method)
        guess = throughput.lone_rate(engine, traffic, Full())
        rates[name] = throughput.sustained_rate(engine, traffic, method, deadline_ms, guess)
    gain = rates["cacheblend"] / rates["full"] if rates["full"] else math.nan
    against = f"full, at a p99 of {deadline_ms:g} ms"
    return {
        "case": "request rate",
        "against": against,
        "rates": rates,
        "speedup": dict.fromkeys(("median", "p10", "p90"), gain),
    }
