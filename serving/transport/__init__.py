"""Carries messages between a gateway and a replica."""
