"""Binary HTTP (RFC 9292), in its known-length and indeterminate-length forms."""

from underseal_core.bhttp.decoder import RequestDecoder, ResponseDecoder
from underseal_core.bhttp.encoder import encode, encode_content, encode_end, encode_head, parts
from underseal_core.bhttp.message import Fields, RequestHead, ResponseHead

__all__ = [
    "Fields",
    "RequestDecoder",
    "RequestHead",
    "ResponseDecoder",
    "ResponseHead",
    "encode",
    "encode_content",
    "encode_end",
    "encode_head",
    "parts",
]
