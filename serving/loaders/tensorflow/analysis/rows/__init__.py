"""Whether callers' rows can be joined, found by following the batch axis through a graph.

*Proven* means: if a run on joined rows succeeds, then so does each caller's own run, and it gives
that caller's rows of the joined result, up to rounding. An op that no output or check needs is
ignored, as TensorFlow itself may prune it.
"""
