"""What names a model in a store key."""

from __future__ import annotations

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from chunkreuse.model.placement import Offloaded, offloaded
from chunkreuse.model.variants.quantised import is_quantised, parts

NOT_THE_MODEL = {"_name_or_path", "transformers_version", "architectures", "use_cache", "dtype"}


def fingerprint(model: Any) -> str:
    """A hash of every weight and buffer, and of the config. A name or a sample could miss a fine-tune."""
    config = {key: value for key, value in model.config.to_dict().items() if key not in NOT_THE_MODEL}
    digest = hashlib.sha256(json.dumps(config, sort_keys=True, default=str).encode())
    away = offloaded(model)
    held = _held(model, away)
    with ThreadPoolExecutor(4) as pool:
        hashes = dict(zip(held, pool.map(lambda pair: _hash_held(*pair), held.values()), strict=True))
    # Offloading unties weights, and where a model is placed does not make it another model.
    for copy, original in (getattr(model, "all_tied_weights_keys", None) or {}).items():
        if {copy, original} & away.keys() and hashes.get(copy) == hashes.get(original):
            hashes.pop(copy, None)
    for part in hashes.values():
        digest.update(part)
    return digest.hexdigest()


def _held(model: Any, away: dict[str, Offloaded]) -> dict[str, tuple[Any, Tensor | Offloaded]]:
    """Each weight, then each buffer, by name and with its module. One that modules share comes once."""
    held = {}
    for named in model.named_parameters, model.named_buffers:
        once = dict(named())
        for name, tensor in named(remove_duplicate=False):
            if name in away or name in once:
                held[name] = model.get_submodule(name.rpartition(".")[0]), away.get(name, tensor)
    return held


def _hash_held(module: Any, value: Tensor | Offloaded) -> bytes:
    if isinstance(value, Offloaded):
        return _hash(value.read())
    if not is_quantised(value):
        return _hash(value)
    tensors, settings = parts(module, value)
    return b"".join(map(_hash, tensors)) + repr(settings).encode()


def _hash(tensor: Tensor) -> bytes:
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.digest()
