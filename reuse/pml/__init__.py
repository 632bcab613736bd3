"""Prompt Cache's markup: a schema of modules, and prompts that import them."""

from chunkreuse.pml.schema import Schema

__all__ = ["Schema"]
