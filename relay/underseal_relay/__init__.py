"""An Oblivious HTTP relay (RFC 9458): it learns who asks, never what."""
