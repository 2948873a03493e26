"""Reads the RFC 9457 problem in an answer that came in the clear."""

import msgspec


class Problem(msgspec.Struct):
    type: str = ""
    code: str = ""


def problem_in(body: bytes) -> Problem:
    try:
        return msgspec.json.decode(body, type=Problem)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return Problem()
