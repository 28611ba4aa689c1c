"""The listener on each node: maps URLs and RPCs to replicas. Never parses a tensor."""
