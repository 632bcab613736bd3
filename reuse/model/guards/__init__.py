"""Guards against changes to the model that would make stored KV wrong."""

from chunkreuse.model.guards.hooks import HookGuard
from chunkreuse.model.guards.weights import WeightGuard

__all__ = ["HookGuard", "WeightGuard"]
