"""Flags and config files, read into one pydantic model."""
