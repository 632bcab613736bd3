"""Passes on fixed buffers, captured as CUDA graphs and replayed.

A method's hooks are Python and cannot be captured. So a pass pauses wherever a hook must run, and becomes
one graph for each stretch between pauses.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from chunkreuse.model.architecture import relative_error, tolerance

MOST_PROGRAMS = 384  # the least recently used one is dropped
SMALL_BUCKET = 32
BUCKETS_PER_DOUBLING = 16

Pause = Callable[[], object]
Program = Callable[[Pause], Tensor]  # a pass. Its output is valid until another program runs
Capture = Callable[[Program], Program]
P = TypeVar("P", bound=Program)
T = TypeVar("T")


def bucket(count: int) -> int:
    """Round a number of rows or tokens up to one of a few sizes, which later requests meet again."""
    if count <= 2:
        return count
    power = 1 << (count - 1).bit_length()
    if power <= SMALL_BUCKET:
        return power
    step = max(SMALL_BUCKET, power // 2 // BUCKETS_PER_DOUBLING)
    return -(-count // step) * step


class CudaCapture:
    """Turns a program into a replay of it. All graphs share their memory, as they never run together."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, program: Program) -> Program:
        with torch.cuda.device(self._device):
            self._refuse_waits(program)
            graphs, output = self._capture(program)

        def replay(pause: Pause) -> Tensor:
            graphs[0].replay()
            for graph in graphs[1:]:
                pause()
                graph.replay()
            return output

        return replay

    @staticmethod
    def _refuse_waits(program: Program) -> None:
        """A wait for the device, as in some mixtures of experts, must fail before it reaches a capture."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("error")
        try:
            program(_no_hook)
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    def _capture(self, program: Program) -> tuple[list[torch.cuda.CUDAGraph], Tensor]:
        graphs: list[torch.cuda.CUDAGraph] = []

        def begin() -> None:
            graphs.append(torch.cuda.CUDAGraph())
            graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")

        def pause() -> None:
            graphs[-1].capture_end()
            begin()

        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream), warnings.catch_warnings():
            # Nothing may follow the last pause of a pass that gives no logits.
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            begin()
            try:
                output = program(pause)
            finally:
                graphs[-1].capture_end()
        return graphs, output


class Graphs:
    """The programs of one engine. Each is captured at its first use, and compared with its eager pass.

    `new_capture` may give None, as it does in Triton's interpreter. The programs then run eagerly.
    """

    def __init__(self, dtype: torch.dtype, new_capture: Callable[[], Capture | None]) -> None:
        self.working = True  # until a capture fails or gives a wrong result
        self.checking = False  # whether every replay is compared with the eager pass, not only the first
        self.captured = 0  # how many programs have been captured so far
        self._dtype = dtype
        self._new_capture = new_capture
        self._suspended = False
        self.forget()

    def forget(self) -> None:
        """Drop every graph, since each holds the adapters and addresses that it was captured with."""
        self._programs: dict[Hashable, Any] = {}
        self._replays: dict[Program, Program] = {}
        self._shared: dict[Hashable, Any] = {}
        # torch cannot use the handle of a memory pool again once all of its graphs are gone.
        self._capture = self._new_capture()

    @property
    def captures(self) -> bool:
        return self._capture is not None

    @property
    def usable(self) -> bool:
        return self.working and not self._suspended

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Make every pass inside the block run eagerly."""
        before = self._suspended
        self._suspended = True
        try:
            yield
        finally:
            self._suspended = before

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Give a buffer that several programs use, made at the first call."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def program(self, key: Hashable, make: Callable[[], P]) -> P:
        """Give the program for a shape, made at the first call."""
        program = self._programs.pop(key, None) or make()
        self._programs[key] = program
        if len(self._programs) > MOST_PROGRAMS:
            self._replays.pop(self._programs.pop(next(iter(self._programs))), None)
        return program

    def run(self, program: Program, pause: Pause | None = None) -> Tensor | None:
        """Replay a program whose inputs are in place. None means that the pass must run eagerly."""
        with self.suspended():  # a pass that a hook starts would overwrite this one's buffers
            replay = self._replay_of(program)
            return None if replay is None else replay(pause or _no_hook)

    def _replay_of(self, program: Program) -> Program | None:
        if self._capture is None:
            return program
        if program in self._replays and not self.checking:
            return self._replays[program]
        expected = program(_no_hook).clone()
        try:
            replay = self._replays.get(program) or self._capture(program)
        except RuntimeError as error:
            self._give_up(f"this model's pass cannot be captured ({str(error).strip().splitlines()[0]})")
            return None
        if not (distance := relative_error(replay(_no_hook), expected)) <= tolerance(self._dtype):
            self._give_up(f"a replayed graph is {distance:.2%} from the eager pass")
            return None
        self.captured += program not in self._replays
        self._replays[program] = replay
        return replay

    def _give_up(self, reason: str) -> None:
        warnings.warn(f"CUDA graphs are off, so short passes will be slower: {reason}", stacklevel=1)
        self.working = False
        self.forget()


def _no_hook() -> None:
    pass
