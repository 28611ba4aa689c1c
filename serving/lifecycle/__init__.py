"""Which versions run, where, and who gets the traffic. No I/O and no clock."""
