"""GGUF files for llama.cpp: writing a loaded model as one, and checking the dtype of a user's."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from chunkreuse.errors import InputError

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
TYPES = {
    torch.float32: gguf.GGMLQuantizationType.F32,
    torch.float16: gguf.GGMLQuantizationType.F16,
    torch.bfloat16: gguf.GGMLQuantizationType.BF16,
}


def write_gguf(model: Any, path: Path) -> None:
    """Write a model's weights in their own dtype. The vocabulary is made up, since only ids are sent."""
    config = model.config
    if config.model_type not in ARCHITECTURES:
        raise InputError(f"a GGUF file is written only for {', '.join(ARCHITECTURES)}: give one with --gguf")
    architecture = ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    _add_sizes(writer, model)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"[{token}]" for token in range(config.vocab_size)])
    for name, weight in _tensors(model, architecture).items():
        if weight.ndim == 1:
            weight = weight.float()  # llama.cpp takes norms and biases only in fp32
        raw = weight.contiguous().view(torch.uint8).numpy()  # numpy has no bf16
        writer.add_tensor(name, raw, raw_dtype=TYPES[weight.dtype])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def require_dtype(path: Path, dtype: torch.dtype) -> None:
    """Refuse a file whose layers are stored in another type, since its times would not compare."""
    try:
        tensors = gguf.GGUFReader(path).tensors
    except (ValueError, IndexError):
        raise InputError(f"{path} is not a whole GGUF file") from None
    # Small matrices, such as a router's, stay in fp32 in any file.
    layers = [tensor for tensor in tensors if tensor.name.startswith("blk.")]
    size = sum(tensor.n_elements for tensor in layers)
    other = [tensor for tensor in layers if tensor.tensor_type != TYPES[dtype]]
    if sum(tensor.n_elements for tensor in other) > 0.05 * size:
        found = max(other, key=lambda tensor: tensor.n_elements).tensor_type
        raise InputError(f"{path} holds {found.name} weights, and ours are {TYPES[dtype].name}")


def _add_sizes(writer: gguf.GGUFWriter, model: Any) -> None:
    config = model.config
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_dim(model))
    writer.add_value_length(_head_dim(model))
    writer.add_rope_dimension_count(_head_dim(model))
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _tensors(model: Any, architecture: gguf.MODEL_ARCH) -> dict[str, Tensor]:
    """The weights under llama.cpp's names and in its layout. A tied head is left out, as it expects."""
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    is_llama = architecture == gguf.MODEL_ARCH.LLAMA
    tensors = {}
    for name, parameter in model.named_parameters():
        renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if renamed is None or type(parameter) is not torch.nn.Parameter or parameter.dtype not in TYPES:
            raise InputError(f"{name} is not a plain weight that llama.cpp knows: give a file with --gguf")
        weight = parameter.detach()
        if is_llama and (".q_proj." in name or ".k_proj." in name):
            weight = _interleaved(weight, _head_dim(model))
        tensors[renamed] = weight
    if is_llama and model.config.rope_parameters["rope_type"] != "default":
        tensors["rope_freqs.weight"] = _frequency_divisors(model)
    return tensors


def _interleaved(weight: Tensor, head_dim: int) -> Tensor:
    """Reorder each head's rows: transformers rotates dimension i with i + half, and llama.cpp with i + 1."""
    return weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def _frequency_divisors(model: Any) -> Tensor:
    """What scaled RoPE, such as Llama 3's, divides each plain frequency by."""
    exponents = torch.arange(0, _head_dim(model), 2) / _head_dim(model)
    plain = model.config.rope_parameters["rope_theta"] ** -exponents
    return plain / model.get_decoder().rotary_emb.inv_freq.float()


def _head_dim(model: Any) -> int:
    return model.get_decoder().layers[0].self_attn.head_dim
