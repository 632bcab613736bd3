"""The fused norms, gates and RoPE, against the stock modules. With no GPU, they run in the interpreter."""

import pytest
import torch
from families import FAMILIES, family
from tiny import random_ids
from torch.testing import assert_close
from transformers.models.llama import modeling_llama

from chunkreuse import Engine, Prompt, StoreConfig, Text
from chunkreuse.engine import startup
from chunkreuse.methods import Prefix

fused_triton = pytest.importorskip("chunkreuse.kernels.fused_triton")
fusion = pytest.importorskip("chunkreuse.model.fusion")
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp", "ignore:CUDA graphs are off")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IDS = random_ids(5, 0)


def randn(*shape, dtype):
    return torch.randn(shape, device=DEVICE).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, *[torch.bfloat16] * (DEVICE == "cuda")])
@pytest.mark.parametrize("width", [10, 128, 4100])
def test_each_kernel_is_the_exact_result_rounded_once(dtype, width):
    torch.manual_seed(0)
    x, up = randn(2, 1, 3, width + 1, dtype=dtype)[..., 1:]  # neither is contiguous
    weight = randn(width, dtype=dtype)
    exact = torch.nn.functional.rms_norm(x.double(), [width], weight.double() + 1, 0.1)
    assert_close(fused_triton.rms_norm(weight, 0.1, 1, x), exact.to(dtype))
    exact = torch.nn.functional.silu(x.double()) * up.double()
    assert_close(fused_triton.silu_gate(x, up), exact.to(dtype))
    inputs = [randn(1, heads, 3, width, dtype=dtype) for heads in (5, 2)] + [x, up]
    exact = modeling_llama.apply_rotary_pos_emb(*(tensor.double() for tensor in inputs))
    assert_close(fused_triton.apply_rope(*inputs), [tensor.to(dtype) for tensor in exact])


@pytest.fixture
def kernels_that_ran(monkeypatch):
    """Gives a function that serves a prompt on a fused engine, and holds its logits to the stock ones."""
    ran = set()
    for name in "rms_norm", "silu_gate", "apply_rope":
        kernel = getattr(fusion, name)
        monkeypatch.setattr(fusion, name, lambda *args, n=name, k=kernel: ran.add(n) or k(*args))
    runner = startup.ModelRunner
    monkeypatch.setattr(startup, "ModelRunner", lambda model, fused: runner(model, fused=True))

    def serve(model, then=lambda: None):
        engine = Engine(model.to(DEVICE), store=StoreConfig(device_gib=0.01), kernels="torch")
        with torch.no_grad():
            expected = model(torch.tensor([IDS], device=DEVICE)).logits[0, -1]
        then()
        ran.clear()
        assert_close(engine.prefill(Prompt([Text(IDS)]), Prefix()).logits, expected, atol=1e-4, rtol=0)
        return ran

    return serve


EVERY = {"rms_norm", "silu_gate", "apply_rope"}
FUSED = {
    "llama": EVERY,
    "qwen3": EVERY,
    "olmo2": EVERY,
    "gemma2": {"rms_norm", "apply_rope"},  # its gate is a GELU, and its norms add one to their weights
    "cohere": {"silu_gate"},  # it has layer norms, and rotates neighbouring channels
    "phi3": {"rms_norm"},  # it has one matrix for gate and up, and rotates half of each head
    "gpt_oss": {"rms_norm"},
}


@pytest.mark.parametrize("name", FAMILIES if DEVICE == "cuda" else FUSED)
def test_a_family_gets_the_kernels_that_fit_it_and_keeps_its_logits(kernels_that_ran, name):
    ran = kernels_that_ran(family(name))
    assert ran == FUSED.get(name, ran)


@pytest.mark.parametrize("change", [lambda gate: gate.clamp(max=50), lambda gate: 1.001 * gate])
def test_a_gate_that_is_nearly_the_usual_one_is_left_alone(kernels_that_ran, monkeypatch, change):
    def forward(self, x):
        return self.down_proj(self.act_fn(change(self.gate_proj(x))) * self.up_proj(x))

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", forward)
    assert kernels_that_ran(family("llama")) == EVERY - {"silu_gate"}


def test_a_hook_on_the_activation_still_runs(kernels_that_ran):
    model = family("llama")
    seen = []
    activation = model.model.layers[0].mlp.act_fn
    kernels_that_ran(model, lambda: activation.register_forward_hook(lambda *_: seen.append(True)))
    assert seen


def test_the_callers_model_keeps_the_stock_code(kernels_that_ran):
    model = family("llama")
    ran = kernels_that_ran(model)
    ran.clear()
    model(torch.tensor([IDS], device=DEVICE))
    assert not ran
