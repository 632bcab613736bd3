"""Compile each kernel for sm_80 and sm_90 with no GPU, and print a JSON line about it.

The real wrappers are called, so the signatures and specialisations are those of a real launch.
"""

import json
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from chunkreuse.kernels import Kernels, fused_triton
from chunkreuse.kernels.attention import Visible
from chunkreuse.kernels.codec import CODECS, Quantised
from chunkreuse.kernels.rotation import Rope, Rotation
from chunkreuse.kernels.runs import AttentionSpec, Pages, Reader, Run


def compile_only(kernel, grid):
    def launch(*args, **options):
        built = kernel.warmup(*args, grid=grid, **options)
        facts = {"name": built.name, "arch": built.metadata.target.arch, "shared": built.metadata.shared}
        print(json.dumps(facts | {"tf32": ".tf32" in built.asm["ptx"]}))

    return launch


def target(arch):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: arch,  # Triton keeps one compiler for each device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
        )
    )


def launch_all(dtype, dim, rows, softcap, pairs, interleaved, heads=32, kv_heads=8, sinks=None, codec=None):
    kernels, slots = Kernels.load(triton=True), torch.arange(rows)
    kv, query = torch.zeros(2, 1024, kv_heads, dim, dtype=dtype), torch.zeros(rows, heads, dim, dtype=dtype)
    rotation = Rotation(*torch.zeros(2, rows, pairs), interleaved) if pairs else None
    kernels.attention(query, *kv, Visible(slots * 0, slots + 1), 0.1, softcap)
    kernels.scatter(kv, slots, torch.zeros(rows, 2, kv_heads, dim), rotation)
    kernels.deviation(kv[0, :rows], kv[1], slots)
    stored = Quantised.of(CODECS[codec], kv[: 1 if kv_heads == 1 else 2]) if codec else kv
    kernels.gather(stored, slots, kv, rotation)
    few = np.arange(1024, 1024 + min(rows, 40))
    reader = Reader([Run(Pages([stored], range(64)), 0, 1024, 0, 5)], [few], [kv], [few])
    rope = Rope(torch.ones(pairs), interleaved) if pairs else None
    spec = AttentionSpec(rope, 0.1, softcap, None, sinks=sinks)
    kernels.paged([reader], [spec], heads)(0, query[: len(few)], *kv[:, : len(few)])


def launch_fused():
    hidden = torch.zeros(1, 5, 4096, dtype=torch.bfloat16)
    fused_triton.rms_norm(hidden[0, 0], 1e-5, 0, hidden)
    fused_triton.silu_gate(hidden, hidden)
    heads = hidden.unflatten(2, (32, 128)).transpose(1, 2)
    fused_triton.apply_rope(heads, heads[:, :8], heads[:, 0], heads[:, 0])


if __name__ == "__main__":
    triton.JITFunction.__getitem__ = compile_only
    for arch in (80, 90):
        target(arch)
        launch_fused()
        launch_all(torch.bfloat16, 128, 1000, None, 64, False)  # Llama-3.1-8B, prefill
        launch_all(torch.float16, 256, 1000, 50.0, 48, True)  # the widest head, and every option
        launch_all(torch.float32, 64, 1, None, 0, False)  # decoding splits the keys
        launch_all(torch.float32, 64, 1, None, 0, False, sinks=torch.zeros(32))
    # The largest blocks are a latent's. Compiling is slow, so each target takes some of the codecs.
    target(80)
    launch_all(torch.bfloat16, 576, 1, None, 32, True, heads=128, kv_heads=1, codec="int4")  # DeepSeek-V3
    target(90)
    launch_all(torch.float32, 64, 1, None, 0, False, codec="fp8")
