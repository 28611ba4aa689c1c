"""Polls storage, and starts and stops replicas and gateways. Never on the request path."""
