"""The parts of the `lookup_table` platform."""
