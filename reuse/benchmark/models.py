"""The model to time: a real one, or random weights in a named shape, which need no download."""

from __future__ import annotations

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig

from chunkreuse import Engine, StoreConfig
from chunkreuse.errors import require_choice

_FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
RANDOM = {
    "random:tiny": (3, 32, 48, 2, 1, 512),
    "random:small": (4, 128, 352, 4, 2, 4096),
    "random:llama-3.1-8b": (32, 4096, 14336, 32, 8, 128256),
}
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def random_config(name: str) -> PretrainedConfig:
    require_choice("a random model", name, *RANDOM)
    sizes = dict(zip(_FIELDS, RANDOM[name], strict=True))
    return AutoConfig.for_model(
        "llama", max_position_embeddings=131072, rope_parameters=dict(_LLAMA_3_ROPE), **sizes
    )


def load_engine(
    name: str, dtype: str | None, device: str | None, store: StoreConfig, kernels: str = "auto"
) -> Engine:
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    require_choice("the device", device, "cpu", *(["cuda", *gpus] if gpus else []))
    dtype = dtype or ("float32" if device == "cpu" else "bfloat16")
    if name.startswith("random:"):
        config = random_config(name)
        torch.manual_seed(0)
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
        engine = Engine(model.eval(), store=store, kernels=kernels)
    else:
        engine = Engine.from_pretrained(name, dtype=dtype, device=device, store=store, kernels=kernels)
    return engine
