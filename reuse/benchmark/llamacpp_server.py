"""A `llama-server` process on loopback, which runs only while it answers a request."""

from __future__ import annotations

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from chunkreuse.errors import InputError

PROGRAM = "llama-server"
HOST = "127.0.0.1"
START_SECONDS = 600
SETTLE_SECONDS = 0.05  # for torch's threads, which spin for a while after our own work
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Setting:
    """The options of llama.cpp that change its speed."""

    flash_attention: str
    kv_type: str
    batch: int

    def __str__(self) -> str:
        return f"-fa {self.flash_attention} -ctk {self.kv_type} -ctv {self.kv_type} -ub {self.batch}"


class Server:
    """Times are the server's own, so they leave out HTTP and JSON."""

    def __init__(self, process: subprocess.Popen, port: int) -> None:
        self.process = process
        self.port = port

    def build(self) -> str:
        """llama.cpp's build number and commit."""
        return self._request("/props")["build_info"]

    def prefill_ms(self, ids: Sequence[int], stored: int = 0) -> float:
        """The time to the first token, when the server has KV for the first `stored` tokens."""
        if stored:
            self._complete(ids[:stored])
        timings = self._complete(ids, cache_prompt=stored > 0)["timings"]
        if timings["prompt_n"] != len(ids) - stored:
            raise InputError(f"it computed {timings['prompt_n']} tokens, not {len(ids) - stored}")
        return timings["prompt_ms"]

    def decode_ms(self, ids: Sequence[int], new_tokens: int) -> float:
        """The time for each greedy token after the first, which belongs to the prefill."""
        timings = self._complete(ids, n_predict=new_tokens)["timings"]
        if timings["predicted_n"] != new_tokens:
            raise InputError(f"it generated {timings['predicted_n']} tokens, not {new_tokens}")
        return timings["predicted_ms"] / (new_tokens - 1)

    def log_probabilities(self, ids: Sequence[int], vocab: int) -> Tensor:
        """The whole distribution of the next token, `[vocab]`."""
        (token,) = self._complete(ids, n_probs=vocab)["completion_probabilities"]
        found = {entry["id"]: entry["logprob"] for entry in token["top_logprobs"]}
        if found.keys() != set(range(vocab)):
            raise InputError("its vocabulary is not our model's")
        return torch.tensor([found[token] for token in range(vocab)], dtype=torch.float64)

    def wait_until_ready(self, log: IO[bytes]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None:
            with suppress(InputError):
                self._request("/health")
                return
            if time.monotonic() > deadline:
                raise InputError(f"{PROGRAM} did not start in {START_SECONDS} seconds")
            self.process.send_signal(signal.SIGCONT)  # so that it goes on loading
        log.seek(0)
        lines = log.read().decode(errors="replace").strip().splitlines()
        errors = [line for line in lines if "error" in line] or lines[-1:]
        raise InputError(" ".join([f"{PROGRAM} exited with status {self.process.returncode}.", *errors[:1]]))

    def _complete(self, ids: Sequence[int], **options: Any) -> Any:
        greedy = {"samplers": ["top_k"], "top_k": 1, "ignore_eos": True}
        body = {"prompt": list(ids), "n_predict": 1, "cache_prompt": True, **greedy, **options}
        return self._request("/completion", json.dumps(body))

    def _request(self, path: str, body: str | None = None) -> Any:
        """The process is suspended between requests, since its idle threads would spin on our cores."""
        time.sleep(SETTLE_SECONDS)
        connection = HTTPConnection(HOST, self.port)
        self.process.send_signal(signal.SIGCONT)
        try:
            connection.request("POST" if body else "GET", path, body)
            answer = json.load(connection.getresponse())
        except (OSError, HTTPException, ValueError) as error:
            raise InputError(f"{PROGRAM} did not answer: {error}") from None
        finally:
            connection.close()
            self.process.send_signal(signal.SIGSTOP)
        if "error" in answer:
            raise InputError(f"{PROGRAM} refused a request: {answer['error']['message']}")
        return answer


@contextmanager
def serve(model: Path, setting: Setting, threads: int, context: int) -> Iterator[Server]:
    """Start a server on the CPU for one GGUF file, and kill it at the end."""
    port = _free_port()
    command = [PROGRAM, "--model", str(model), "--host", HOST, "--port", str(port), *str(setting).split()]
    command += ["--threads", str(threads), "--ctx-size", str(context), "--batch-size", str(context)]
    command += ["--device", "none", "--parallel", "1", "--cache-ram", "0", "--no-webui"]
    # Any option can also come from such a variable, and would then go unreported.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            preexec_fn=_die_with_parent(),
        ) as process,
    ):
        try:
            server = Server(process, port)
            server.wait_until_ready(log)
            yield server
        finally:
            process.kill()


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def _die_with_parent() -> Callable[[], object] | None:
    """On Linux, a call that makes the kernel end the child even if we are killed."""
    if sys.platform != "linux":
        return None
    return partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL))
