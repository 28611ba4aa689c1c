"""Takes a client's call to a replica, and its reply back."""
