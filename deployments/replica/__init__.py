"""The process that holds loaded versions."""
