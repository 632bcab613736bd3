"""Forward passes. Read passes.py, then batch.py and steps.py."""
