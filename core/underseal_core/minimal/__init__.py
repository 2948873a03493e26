"""Cuts a request down to what a model server needs to answer, with nothing that tells who asked.

The client applies the rules in `table` before it seals, and the gateway applies them again.
"""

from underseal_core.minimal.answer_filter import AnswerFilter
from underseal_core.minimal.local_answers import description, error_body, listing
from underseal_core.minimal.names import model_named, route_of
from underseal_core.minimal.request import MAX_REQUEST_BYTES, Call, Listing, parse
from underseal_core.minimal.vectors import as_floats

__all__ = [
    "MAX_REQUEST_BYTES",
    "AnswerFilter",
    "Call",
    "Listing",
    "as_floats",
    "description",
    "error_body",
    "listing",
    "model_named",
    "parse",
    "route_of",
]
