"""Prompts: spans and chat messages."""

from chunkreuse.prompt.base import Prompt
from chunkreuse.prompt.spans import Chunk, Span, Text
from chunkreuse.prompt.text import Tokens, encode_text

__all__ = ["Chunk", "Prompt", "Span", "Text", "Tokens", "encode_text"]
