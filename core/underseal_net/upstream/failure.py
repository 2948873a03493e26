"""How an exchange with an upstream server fails."""

from typing import Literal

from underseal_core.errors import NetworkError

# The proxy error types of RFC 9209, section 2.3.
Failure = Literal[
    "dns_error",
    "connection_refused",
    "connection_timeout",
    "connection_terminated",
    "destination_unavailable",
    "tls_certificate_error",
    "tls_protocol_error",
    "http_protocol_error",
    "http_response_incomplete",
    "http_response_header_section_size",
]


class UpstreamError(NetworkError):
    """An exchange failed. The message is fixed text, and quotes nothing that either side sent."""

    def __init__(self, failure: Failure, message: str) -> None:
        super().__init__(failure, message)
        self.failure = failure
        self.message = message

    def __str__(self) -> str:
        return self.message

    @property
    def maybe_sent(self) -> bool:
        """Whether the server may have seen the request."""
        return self.failure == "connection_terminated" or self.failure.startswith("http_")
