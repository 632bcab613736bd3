import atexit
import gc
import os
from contextlib import suppress

import interpreter
import pytest
import torch
from hypothesis import settings

os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
    with suppress(ImportError, AttributeError):  # another Triton runs the same tests, only slower
        interpreter.speed_up()

# Tiny models gain nothing from threads, and parallel test workers would fight over them.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"  # for subprocesses

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_finish():
    """The runner collects garbage each time it unloads a model, which took a second with the libraries."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton's bindings report them as leaks


@pytest.fixture(params=["gathered", "in place"])
def either_path(request, monkeypatch):
    """Prompts as short as the tests' are gathered, unless they are made to attend to the stored pages."""
    if request.param == "in place":
        monkeypatch.setattr("chunkreuse.engine.forward.in_place.LEAST_TOKENS", 1)
    else:
        monkeypatch.setattr("chunkreuse.engine.forward.in_place.MOST_ROWS", 0)
