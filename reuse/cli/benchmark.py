"""`chunkreuse-benchmark`. torch is imported only once the options have passed."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from chunkreuse.benchmark import CASES, TRAINED_CASES
from chunkreuse.cli.common import named_methods, refuse
from chunkreuse.errors import InputError, require_integer, require_number, require_positive

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULTS: dict[str, object] = {
    "model": DEFAULT_MODEL,
    "cases": CASES,
    "ratio": [0.15],
    "chunks": [8],
    "chunk_tokens": 512,
    "new_tokens": 32,
    "requests": 16,
}
MODE_DEFAULTS: dict[str, dict[str, object]] = {
    "scaling": {"model": "random:small"},
    "batch": {"cases": ["reposition"], "new_tokens": 8},
    "throughput": {
        "chunks": [4],
        "chunk_tokens": 128,
        "new_tokens": 8,
        "requests": 24,
        "method": ["cacheblend"],
        "plot": Path("throughput.png"),
    },
}
BATCH_CASES = ("cacheblend", "driftblend", "distilled", "prompt_cache", "reposition", "nothing_stored")
MODES = """modes:
  prefill     time to first token, and where it goes (the default); then llama.cpp, if it is on PATH
  decode      time for each generated token, against stock generate
  batch       many requests over the same chunks, at once and one at a time
  throughput  time to first token against the rate of random arrivals, with a plot
  scaling     time and peak memory as the prompt and the store grow
  controller  the CacheBlend ratio that each tier's loading hides, and the cheapest tier that keeps up
"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="chunkreuse-benchmark",
        description="Time methods against full recomputation, in interleaved runs on random tokens.",
        epilog=MODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "mode",
        nargs="?",
        default="prefill",
        choices=["prefill", "decode", "batch", "throughput", "scaling", "controller"],
    )
    add(
        "--model",
        help="a hub id, a folder, random:tiny, random:small or random:llama-3.1-8b "
        "(default: SmolLM2-135M-Instruct; random:small for scaling)",
    )
    add("--dtype", choices=["float32", "float16", "bfloat16"], help="default: float32; bfloat16 on a GPU")
    add("--device", help="default: cuda if there is one")
    cases = f"{', '.join(CASES)}; and only if named, {', '.join(TRAINED_CASES)}"
    add("--cases", nargs="+", choices=CASES + TRAINED_CASES, metavar="CASE", help=cases)
    add("--ratio", nargs="+", type=float, help="one or more (default: 0.15)")
    add("--chunks", nargs="+", type=int, help="one or more, to sweep length (default: 8; throughput: 4)")
    add("--chunk-tokens", type=int, help="default: 512; throughput: 128")
    add("--question-tokens", type=int, default=20, help="default: 20")
    add("--repeats", type=int, default=5, help="timed rounds, after one that is not (default: 5)")
    add("--new-tokens", type=int, help="tokens to generate (default: 32; batch and throughput: 8)")
    add("--requests", type=int, help="batch: its size (default: 16); throughput: at each rate (default: 24)")
    add(
        "--method",
        action="append",
        metavar="'NAME [KEY=VALUE ...]'",
        help="throughput: a config's name, or MODULE.CLASS; may be repeated (default: cacheblend)",
    )
    add(
        "--rates",
        nargs="+",
        type=float,
        metavar="PER_S",
        help="throughput: by default 0.5 to 4 times what full serves",
    )
    add("--corpus", type=int, metavar="CHUNKS", help="throughput: by default 4 times --chunks")
    add("--plot", type=Path, metavar="FILE", help="throughput: PNG, PDF or SVG (default: throughput.png)")
    add("--token-budget", type=int, help="the most rows in one pass (default: the engine's)")
    add("--kernels", choices=["auto", "torch", "triton"], default="auto", help="auto is Triton on CUDA")
    add("--sizes", nargs="+", type=int, default=[1000, 10000], help="scaling: tokens, and stored chunks")
    add("--device-gib", type=float, help="the pool's budget (default: the store's)")
    add("--serve-from", choices=["device", "host", "disk"], default="device", help="the tier that holds KV")
    add("--disk", type=Path, metavar="FOLDER", help="a folder on the disk to measure; it is left as it was")
    add("--bandwidth", nargs="+", type=float, default=[], metavar="GB_S", help="simulate slower storage")
    peer = parser.add_mutually_exclusive_group().add_argument
    peer("--gguf", type=Path, metavar="FILE", help="prefill: the model for llama.cpp (default: write one)")
    peer("--no-llamacpp", action="store_true", help="prefill: leave llama.cpp out")
    add("--json", type=Path, metavar="FILE", help="also write the results, with every sample, here")
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    args = _parser().parse_args(argv)
    for name in "method", "rates", "corpus", "plot":
        if args.mode != "throughput" and getattr(args, name) is not None:
            raise InputError(f"only the throughput mode takes --{name}")
    if args.mode == "throughput" and (args.cases or args.ratio):
        raise InputError(
            "throughput takes no --cases or --ratio: name a method, as in --method 'cacheblend ratio=0.3'"
        )
    for name, value in (DEFAULTS | MODE_DEFAULTS.get(args.mode, {})).items():
        if getattr(args, name) is None:
            setattr(args, name, value)
    if args.mode == "batch" and not set(args.cases) <= set(BATCH_CASES):
        raise InputError(f"a batch reorders its chunks, so its --cases are among {', '.join(BATCH_CASES)}")
    if args.mode == "throughput":
        _check_throughput(args)
    require_integer("--requests", args.requests, 1)
    if args.token_budget is not None:
        require_integer("--token-budget", args.token_budget, 1)
    for ratio in args.ratio:
        require_number("--ratio", ratio, 0, 1)
    for chunks in args.chunks:
        require_integer("--chunks", chunks, 1)
    for size in args.sizes:
        require_integer("--sizes", size, 64)
    for bandwidth in args.bandwidth:
        require_positive("--bandwidth", bandwidth)
    require_integer("--chunk-tokens", args.chunk_tokens, 1)
    require_integer("--question-tokens", args.question_tokens, 1)
    require_integer("--repeats", args.repeats, 1)
    require_integer("--new-tokens", args.new_tokens, 2)
    if args.mode == "controller":
        if args.serve_from != "device":
            raise InputError("the controller measures every tier: leave out --serve-from")
    elif len(args.bandwidth) > 1:
        raise InputError("only the controller takes more than one --bandwidth")
    elif args.bandwidth and args.serve_from == "device":
        raise InputError("--bandwidth needs --serve-from host or disk")
    elif (args.disk is None) == (args.serve_from == "disk"):
        raise InputError("--serve-from disk and --disk FOLDER go together")
    if args.disk is not None and not args.disk.is_dir():
        raise InputError(f"--disk: {args.disk} is not a folder")
    if args.gguf is not None and args.mode != "prefill":
        raise InputError("only the prefill mode takes --gguf")
    if args.gguf is not None and not args.gguf.is_file():
        raise InputError(f"--gguf: {args.gguf} is not a file")
    if args.json is not None and (args.json.is_dir() or not args.json.parent.is_dir()):
        raise InputError(f"--json: {args.json} must name a file in a folder that exists")
    return args


def _check_throughput(args: argparse.Namespace) -> None:
    if len(args.chunks) > 1:
        raise InputError("throughput takes one value of --chunks")
    for rate in args.rates or ():
        require_positive("--rates", rate)
    if args.corpus is not None:
        require_integer("--corpus", args.corpus, args.chunks[0])
    if args.plot.suffix.lower() not in (".png", ".pdf", ".svg") or not args.plot.parent.is_dir():
        raise InputError(f"--plot: {args.plot} must name a PNG, PDF or SVG file in a folder that exists")


def main(argv: Sequence[str] | None = None) -> None:
    try:
        args = parse(argv)
        from chunkreuse.benchmark.modes import run

        methods = named_methods(args.method) if args.method else {}
        for name, method in methods.items():
            if not method.timeable:
                raise InputError(f"{name} uses what no server could know, so its speed means nothing")
        report = run(args, methods)
        if args.json is not None:
            try:
                args.json.write_text(json.dumps(report, indent=1, default=str) + "\n")
            except OSError as error:
                sys.exit(f"chunkreuse-benchmark: cannot write {args.json}: {error.strerror}")
    except InputError as error:
        refuse("chunkreuse-benchmark", error)
