"""The error tree. A message names its cause and never holds a prompt or a client's address.

Error
├── ConfigError          a file or an option that a person wrote is wrong
├── StateError           stored state is damaged or cannot be written
├── FormatError          a peer's bytes break their format
│   ├── Truncated        they end early
│   ├── TooLarge         they pass a limit
│   └── DecryptionError  they do not open
│       └── WrongKey     a request does not open under any key of this gateway
├── VerificationError    one of the client's checks failed
├── Refusal              a request will not be served, with the status to answer
├── NetworkError         a peer cannot be reached, or broke off
│   ├── RelayError       the same for the relay, or it answered in the clear
│   └── Timeout
└── TokenError           no Privacy Pass token can be had
    └── QuotaExhausted
"""

from typing import Any, Literal

Check = Literal[
    "hardware",
    "freshness",
    "key",
    "release",
    "node",
    "log",
    "consistency",
    "backend",
    "gpu",
    "model",
]


class Error(Exception):
    """The base of every error that Underseal raises."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls the class with `args`, which need not be what its `__init__` takes.
        return _blank, (type(self), self.args), vars(self)


def _blank(kind: type[Error], args: tuple[object, ...]) -> Error:
    return kind.__new__(kind, *args)


class ConfigError(Error):
    pass


class StateError(Error):
    pass


class FormatError(Error):
    pass


class Truncated(FormatError):
    pass


class TooLarge(FormatError):
    pass


class DecryptionError(FormatError):
    pass


class WrongKey(DecryptionError):
    pass


class VerificationError(Error):
    def __init__(self, check: Check, detail: str) -> None:
        super().__init__(check, detail)
        self.check = check
        self.detail = detail

    def __str__(self) -> str:
        return f"the {self.check} check failed: {self.detail}"


class Refusal(Error):
    """`code` is a fixed word for programs; `message` may name a field but never its value."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(status, code, message)
        self.status = status
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class NetworkError(Error):
    pass


class RelayError(NetworkError):
    """Nothing outside the seal is authenticated: the relay can say whatever it likes."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Timeout(NetworkError):
    pass


class TokenError(Error):
    pass


class QuotaExhausted(TokenError):
    pass
