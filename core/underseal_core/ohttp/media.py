"""The names that Oblivious HTTP uses outside the seal. The relay imports nothing else of it."""

REQUEST = "message/ohttp-req"
RESPONSE = "message/ohttp-res"
CHUNKED_REQUEST = "message/ohttp-chunked-req"
CHUNKED_RESPONSE = "message/ohttp-chunked-res"
KEYS = "application/ohttp-keys"
PROBLEM = "application/problem+json"

# RFC 9458, section 5.3.
KEY_PROBLEM = "https://iana.org/assignments/http-problem-types#ohttp-key"


def type_of(content_type: str | None) -> str:
    """A Content-Type field's media type, without its parameters."""
    return (content_type or "").partition(";")[0].strip().lower()
