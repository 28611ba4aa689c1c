"""Request and reply bytes to values and back. No I/O."""
