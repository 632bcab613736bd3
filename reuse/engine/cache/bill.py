"""How many tokens one request adds to the store."""

from __future__ import annotations

from collections import Counter

from chunkreuse.store.store import Store


class Bill:
    def __init__(self) -> None:
        self.added: Counter[str] = Counter()  # tokens, by key
        self.least = 0  # what a simulated cache writes, though the store may still hold it

    def written(self, store: Store) -> int:
        """Once the request's lease has ended, count the tokens stored, less those that no tier took."""
        refused = sum(tokens for key, tokens in self.added.items() if not store.took(key))
        return max(self.least, self.added.total()) - refused
