"""Imports Ray Serve a sixth sooner, by holding off garbage collection. Ray's workers start here."""

import gc

gc.disable()
import ray.serve  # noqa: E402, F401

gc.freeze()
gc.enable()
