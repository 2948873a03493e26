"""The request inside the seal, decoded as it opens so that a large one is held only once."""

from io import BytesIO

from underseal_core import bhttp
from underseal_core.errors import FormatError, Refusal, TooLarge
from underseal_core.protocol.constants import MAX_SEALED_REQUEST


class InnerRequest:
    """Decodes a request. A fault waits for `finish`, or its time would tell the relay too much."""

    def __init__(self) -> None:
        self._decoder = bhttp.RequestDecoder(MAX_SEALED_REQUEST)
        self._content = BytesIO()
        self._fault: Refusal | None = None

    @property
    def head(self) -> bhttp.RequestHead | None:
        return self._decoder.head

    @property
    def failed(self) -> bool:
        return self._fault is not None

    def fail(self, fault: Refusal) -> None:
        """Drops the content, and all that is still to come. The first fault stands."""
        self._fault = self._fault or fault
        self._content = BytesIO()

    def feed(self, plaintext: bytes, *, last: bool = False) -> None:
        if self._fault:
            return
        try:
            self._content.write(self._decoder.feed(plaintext))
            if last:
                self._decoder.finish()
        except TooLarge as error:
            self.fail(Refusal(431, "too_large", str(error)))
        except FormatError as error:
            self.fail(Refusal(400, "bad_request", str(error)))

    def finish(self) -> tuple[bhttp.RequestHead, bytes]:
        with self._content as content:
            if self._fault:
                raise self._fault
            head = self.head
            assert head is not None
            if any(name == "expect" for name, _ in head.fields):  # RFC 9458, section 5.1.
                raise Refusal(417, "bad_request", "a sealed request cannot carry an Expect field")
            return head, content.getvalue()
