"""How tenserve runs on Ray."""
