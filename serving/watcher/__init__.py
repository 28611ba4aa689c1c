"""Runs the lifecycle against real storage and time. Never on the request path."""
