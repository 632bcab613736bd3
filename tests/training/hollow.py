"""Running a model of any size for its memory alone. Large tensors have true shapes, and are never filled."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

LARGE = 2**12  # elements


class Memory(TorchDispatchMode):
    """Counts the bytes of every tensor made inside it for as long as it lives, whoever holds it.

    So `held` includes what autograd saves, and `peak` includes each operation's output.
    """

    def __init__(self):
        super().__init__()
        self.held = 0
        self.peak = 0
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, args=(), options=None):
        output = self._run(operation, args, options or {})
        if not operation.is_view:
            for tensor in _tensors(output):
                self._count(tensor.untyped_storage())
        return output

    def _run(self, operation, args, options):
        return operation(*args, **options)

    def _count(self, storage):
        if storage not in self._storages:
            self._storages.add(storage)
            self.held += storage.nbytes()
            self.peak = max(self.peak, self.held)
            weakref.finalize(storage, self._release, storage.nbytes())

    def _release(self, size):
        self.held -= size


class Hollow(Memory):
    """An operation on large floating-point tensors only allocates its output, which costs no real memory.

    Meta tensors would not do, since methods compute with indices and read them back.
    """

    def __init__(self):
        super().__init__()
        self._outputs = {}  # meta kernels are slow, and every layer repeats the same calls

    def _run(self, operation, args, options):
        if operation.is_view or operation is torch.ops.aten._unsafe_view.default:
            return operation(*args, **options)
        if operation.overloadpacket in (torch.ops.aten.zeros, torch.ops.aten.new_zeros):
            large = torch.Size(args[-1]).numel() > 100 * LARGE
        else:
            large = any(each.is_floating_point() and each.numel() > LARGE for each in _tensors(args))
        if not large:
            return operation(*args, **options)
        if operation._schema.is_mutable:
            return args[0]
        key = operation, repr(tree_map_only(torch.Tensor, _layout, (args, options)))
        if key not in self._outputs:
            args, options = tree_map_only(torch.Tensor, _meta, (args, options))
            if any(argument.name == "device" for argument in operation._schema.arguments):
                options["device"] = "meta"
            self._outputs[key] = operation(*args, **options)
        return tree_map_only(torch.Tensor, _allocate, self._outputs[key])


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _layout(tensor):
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def _meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _allocate(meta):
    tensor = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype)
    if not meta.is_floating_point() and meta.ndim == 1:
        return torch.arange(len(meta)).to(meta.dtype)  # the order from a sort must be a permutation
    if not meta.is_floating_point() or meta.numel() <= LARGE:
        return tensor.zero_()
    return tensor
