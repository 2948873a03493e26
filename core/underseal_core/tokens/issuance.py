"""What Underseal's issuer and client agree on where RFC 9578 leaves it to the deployment."""

import re

REQUEST_PATH = "/token-request"
QUOTA_EXHAUSTED = "quota_exhausted"  # The `code` of a 429, which a proxy's rate limit lacks.


def bearer_is_wellformed(api_key: str) -> bool:
    """Whether an API key has the syntax of a bearer token (RFC 6750, section 2.1)."""
    return re.fullmatch(r"[A-Za-z0-9._~+/-]{1,512}=*", api_key) is not None
