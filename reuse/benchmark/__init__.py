"""`chunkreuse-benchmark`: the engine's speed and memory against full recomputation and its peers."""

CASES = ("cacheblend", "driftblend", "prompt_cache", "reposition", "prefix", "pie", "nothing_stored")
TRAINED_CASES = ("distilled",)  # only when named, as their weights are for one model
