"""Oblivious HTTP (RFC 9458). This file imports nothing, so the relay loads no cryptography."""
