"""The sealed clients on httpx2, which Anthropic's SDK needs. It is installed with that SDK."""

import httpx2

from underseal._client import AsyncCalls, BlockingCalls


class Httpx2Client(BlockingCalls, httpx2.Client):
    _library = httpx2


class AsyncHttpx2Client(AsyncCalls, httpx2.AsyncClient):
    _library = httpx2
