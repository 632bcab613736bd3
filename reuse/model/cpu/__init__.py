"""Quicker equals of stock modules, for fp32 on a CPU. The self-check proves them at load."""
