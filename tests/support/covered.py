"""Reads what a `Shaper` writes."""

from underseal_core import bhttp
from underseal_core.cover import Unshaper


class Reader(Unshaper):
    """Takes Binary HTTP."""

    def __init__(self):
        super().__init__()
        self.decoder = bhttp.ResponseDecoder()

    def feed(self, data):
        return super().feed(self.decoder.feed(data))

    def finish(self):
        self.decoder.finish()
        super().finish()
