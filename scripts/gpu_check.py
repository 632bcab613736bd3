"""Check the Triton kernels against their references, then time every method on a Llama-3.1-8B shape.

Needs torch, triton and transformers, and a GPU with 40 GB. Distilled and SemPIC also need peft.
Nothing is downloaded or installed. The exit status is 1 if a check fails, as when graphs fall back to eager.
A missed speed target is only reported.
"""

import argparse
import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, spec_from_file_location
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = {"chunkreuse": "reuse", "chunkreuse.kernels": "kernels/ops", "chunkreuse.baselines": "baselines"}


class Checkout:
    """Maps this checkout's folders under `chunkreuse`, as installing it would."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return (
            spec_from_file_location(name, ROOT / FOLDERS[name] / "__init__.py") if name in FOLDERS else None
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, which also run without a GPU")
    parser.add_argument("--repeats", type=int, default=5, help="timed rounds (default: 5)")
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="also write the results here, after each step"
    )
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    if args.json is not None and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json: {args.json} must name a file in a folder that exists")
    if find_spec("triton") is None:
        parser.error("Triton is not installed")

    import torch

    if not torch.cuda.is_available():
        if not args.tiny:
            parser.error("there is no CUDA GPU here; --tiny runs on a CPU")
        os.environ["TRITON_INTERPRET"] = "1"
    elif os.environ.get("TRITON_INTERPRET", "0") != "0":
        parser.error("unset TRITON_INTERPRET, or the kernels will not run on the GPU")
    sys.meta_path.insert(0, Checkout)

    from chunkreuse.benchmark.gpu_check import run

    if not run(args.tiny, args.repeats, args.json)["passed"]:
        sys.exit("gpu_check: a check failed, so do not cite any time from this run")


if __name__ == "__main__":
    main()
