"""Guarded rollouts: a candidate's stages, and the verdict on each."""
