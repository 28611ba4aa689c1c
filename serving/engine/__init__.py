"""Runs calls on a loaded servable: decoding, batching, warmup."""
