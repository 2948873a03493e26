"""Cover: a content coding that hides the sizes and times of an answer's pieces.

docs/protocol.md gives the format, and docs/traffic-shape.md what an observer still learns.
"""

from underseal_core.cover.coding import CODING, Head, Mode, request_field, requested_mode
from underseal_core.cover.pace import DEFAULT_RATE, FRAME, SECOND, TICK
from underseal_core.cover.shaper import Shaper
from underseal_core.cover.unshaper import Unshaper

__all__ = [
    "CODING",
    "DEFAULT_RATE",
    "FRAME",
    "SECOND",
    "TICK",
    "Head",
    "Mode",
    "Shaper",
    "Unshaper",
    "request_field",
    "requested_mode",
]
