"""The `python` platform."""
