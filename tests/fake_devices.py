"""Two made-up devices beside the host, which hold CPU memory and keep CUDA's rules on mixing devices.

They are `cpu:1` and `cpu:2`, which torch takes as names and then forgets. Here a storage remembers its own.
Streams, pinned memory and the order in which devices finish their work are not modelled.
"""

import threading
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

HOST, FIRST, SECOND = torch.device("cpu"), torch.device("cpu:1"), torch.device("cpu:2")
# These may mix devices.
NO_NEW_MEMORY = {
    *("__get__", "__set__", "__len__", "size", "dim", "stride", "numel", "data_ptr", "is_inference"),
    *("view", "view_as", "expand", "expand_as", "transpose", "unsqueeze", "unflatten", "untyped_storage"),
    *("copy_", "_foreach_copy_", "_has_compatible_shallow_copy_type"),
}


class MixedDevices(RuntimeError):
    pass


@contextmanager
def fake_devices():
    run = threading.Thread.run

    def in_mode(thread):  # a mode belongs to one thread, and the store loads on another
        with _Mode():
            run(thread)

    with pytest.MonkeyPatch.context() as patch, _Mode():
        patch.setattr(threading.Thread, "run", in_mode)
        if find_spec("triton"):
            _check_launches(patch)
        yield


def _check_launches(patch):
    """Triton launches on the current device, and all of a kernel's tensors must be there."""
    from triton.runtime.interpreter import GridExecutor

    current, launch = [FIRST], GridExecutor.__call__

    @contextmanager
    def device_of(tensor):
        current.append(tensor.device)
        yield
        current.pop()

    def checked(self, *args, **options):
        found = {tensor.device for tensor in _tensors([*args, *options.values()])}
        if found not in ({current[-1]}, {HOST}):
            raise MixedDevices(f"{self.fn.__name__} runs on {current[-1]}, with tensors on {_names(found)}")
        with torch._C.DisableTorchFunction():
            return launch(self, *args, **options)

    patch.setattr(torch.cuda, "device_of", device_of)
    patch.setattr(GridExecutor, "__call__", checked)


class _Mode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        if name == "__get__" and func.__self__.__name__ in ("device", "is_cpu"):
            return _place(args[0]) if func.__self__.__name__ == "device" else _place(args[0]) == HOST
        if name in NO_NEW_MEMORY:
            return func(*args, **kwargs)
        if name in ("numpy", "__array__") and _place(args[0]) != HOST:
            raise TypeError(f"can't convert a {_place(args[0])} tensor to numpy")
        target = _target(name, args, kwargs)
        given = _tensors([*args, *kwargs.values()])
        place = target or _common(name, args, given)
        if place.type != "cpu":
            return func(*args, **kwargs)
        if target:  # or torch would copy a tensor that is there already
            args, kwargs = [*map(_as_host, args)], {key: _as_host(each) for key, each in kwargs.items()}
        out = func(*args, **kwargs)
        if target and name in ("to", "cpu", "type_as", "as_tensor") and _place(out) != target:
            out = out.clone()
        for tensor in _tensors(out) if place != HOST else ():
            if not any(tensor.untyped_storage() is each.untyped_storage() for each in given):
                tensor.untyped_storage().place = place
        return out


def _as_host(value):
    return HOST if isinstance(value, str | torch.device) and str(value).startswith("cpu:") else value


def _target(name, args, kwargs):
    """The device that a call names for its result."""
    named = kwargs.get("device")
    if name == "cpu":
        return HOST
    if name in ("to", "type_as") and named is None and len(args) > 1:
        named = _place(args[1]) if isinstance(args[1], Tensor) else args[1]
    return torch.device(named) if isinstance(named, str | torch.device) else None


def _common(name, args, given):
    if name in ("__getitem__", "__setitem__"):
        # An index may be on the host, and a write to a slice is a copy.
        indices = _tensors(args[1])
        values = _tensors(args[2:]) if indices else ()
        given = [args[0], *(index for index in indices if _place(index) != HOST), *values]
    # A number on the host goes anywhere, but nothing from a device can be written to it.
    written = given[0] if given and name.endswith("_") and not name.endswith("__") else None
    found = {_place(each) for each in given if each.ndim or _place(each) != HOST or each is written}
    if len(found) > 1:
        raise MixedDevices(f"{name} expected all tensors on one device, but found {_names(found)}")
    return found.pop() if found else HOST


def _place(tensor):
    if tensor.is_mkldnn:  # a packed weight, which has no storage
        return HOST
    return getattr(tensor.untyped_storage(), "place", tensor.device)


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, Tensor) else []


def _names(devices):
    return " and ".join(sorted(map(str, devices)))
