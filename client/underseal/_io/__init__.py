"""Waiting and sockets, in a blocking and an async form."""
