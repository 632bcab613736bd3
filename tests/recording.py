"""With no GPU, a recording of a pass's tensor operations stands in for a CUDA graph."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

interpreter = pytest.importorskip("triton.runtime.interpreter")
aten = torch.ops.aten
WAITS = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.nonzero, aten.equal, aten.masked_select}
WAITS |= {aten._unique2, aten.lift_fresh}  # the second is a tensor made from host data
NO_KERNEL = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._fused_sdp_choice}


class Recording(TorchDispatchMode):
    """Every tensor operation and kernel launch, with the very tensors that it used."""

    def __init__(self):
        super().__init__()
        self.calls, self.waits, self._patch = [], [], pytest.MonkeyPatch()

    def __enter__(self):
        launch = interpreter.GridExecutor.__call__

        def recorded(*args, **options):
            self.calls.append((launch, args, options, None))
            with _disable_current_modes(), pytest.MonkeyPatch.context() as patch:
                patch.setattr(self, "waits", [])
                launch(*args, **options)

        self._patch.setattr(interpreter.GridExecutor, "__call__", recorded)
        for name in "tolist", "numpy", "cpu":
            real = getattr(torch.Tensor, name)
            self._patch.setattr(
                torch.Tensor, name, lambda x, f=real: self.waits.append(len(self.calls)) or f(x)
            )
        return super().__enter__()

    def __exit__(self, *error):
        self._patch.undo()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operation, types, args=(), options=None):
        if operation.overloadpacket in WAITS:
            self.waits.append(len(self.calls))
        output = operation(*args, **options or {})
        self.calls.append((operation, args, options or {}, output))
        return output

    @property
    def launches(self):
        """The calls that would start work on a GPU: Triton kernels, uploads, and operations that write."""
        return sum(_launches(*call) for call in self.calls)

    def replay(self, start, stop):
        for call, args, options, output in self.calls[start:stop]:
            again = call(*args, **options)
            for old, new in zip(tree_leaves(output), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def _launches(call, args, options, output):
    operation = getattr(call, "overloadpacket", None)
    if operation in (None, aten.lift_fresh) or call._schema.is_mutable:
        return True
    given, made = (
        {x.untyped_storage().data_ptr() for x in tree_leaves(each) if isinstance(x, torch.Tensor)}
        for each in ((args, options), output)
    )
    return operation not in NO_KERNEL and not made <= given


class Capture:
    """As in a real graph, a replay repeats the recorded operations on the same memory, and runs no Python."""

    def __init__(self):
        self.recordings, self.replays = [], 0

    def __call__(self, program):
        pauses = []
        with Recording() as recording:
            output = program(lambda: pauses.append(len(recording.calls)))
        if recording.waits:
            raise RuntimeError("it waits for the device")
        self.recordings.append(recording)
        return partial(self._replay, recording, pauses, output)

    def _replay(self, recording, pauses, output, pause):
        self.replays += 1
        for start, stop in zip([0, *pauses], [*pauses, None], strict=True):
            recording.replay(start, stop)
            if stop is not None:
                pause()
        return output
