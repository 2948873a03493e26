"""What the client needs to keep a cache for one conversation."""

from rules._values import pick
from underseal._session import conversation, leases
from underseal_core.protocol import cache

FILES = {
    "cache": {
        **pick(cache, "FIELD PATH IDLE HANDLE_SIZE KEPT"),
        **pick(conversation, "TURNS PREAMBLE CALLERS"),
        **pick(leases, "MAX_LEASES CLOSING _LONGEST_REPLY"),
    }
}
