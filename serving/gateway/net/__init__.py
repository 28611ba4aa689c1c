"""Sockets, HTTP/1 and HTTP/2."""
