"""Runs on the client's host. It sends marked prompts, good and bad, and prints how each ended.

The secret mark only ever goes inside the seal. The open mark goes where a relay must read it.
"""

import json
import os
import socket
import ssl
import sys
from contextlib import suppress
from urllib.parse import urlsplit

import httpx

import underseal
from support.service import CHAT, Standard, chat, message
from system.isolation.careless_model import FAILURES
from system.isolation.network import CLIENT
from underseal_core import bhttp
from underseal_core.ohttp import media
from underseal_core.protocol import challenge

SERVICE, RELAY = sys.argv[1:]
SECRET, OPEN = os.environ["SECRET_MARK"], os.environ["OPEN_MARK"]

# An app, or a proxy on its way, that does its best to say who is asking.
TELLING = {
    "x-forwarded-for": CLIENT,
    "x-real-ip": CLIENT,
    "forwarded": f'for="[{CLIENT}]"',
    "via": f"1.1 [{CLIENT}]",
    "user-agent": f"app on {CLIENT}",
    "cookie": f"address={CLIENT}",
}


class Outside(Standard):
    """A standard client that goes through the relay."""

    def __init__(self):
        self.url = f"{RELAY}/node-1"
        headers = {**TELLING, "x-mark": OPEN}
        self.http = httpx.Client(verify=ssl.create_default_context(), headers=headers, timeout=60)


def main():
    ended = {}
    with underseal.Client(SERVICE, allow_simulated=True) as sdk:
        sdk.headers.update(TELLING)

        def ask(word, stream):
            try:
                answer = sdk.post(CHAT, json=chat(f"{word} {SECRET}", stream=stream, user=CLIENT))
            except underseal.Error as error:
                return type(error).__name__
            return [answer.status_code, SECRET in answer.text]

        ended["sdk whole"] = ask("hello", False)
        ended["sdk stream"] = ask("stream", True)
        outside = Outside()
        for name, inner in malformed().items():
            ended[name] = outside.ask(inner).status
        for word in ["hello", "stream", *FAILURES]:
            if word != "crash":
                ended[f"standard {word}"] = standard(outside, word)
        ended |= bad_seals(outside) | bad_http()
        for word in FAILURES:
            ended[f"sdk {word}"] = ask(word, word in ("bad-event", "crash"))
        ended["sdk no model"] = ask("hello", False)
    print(json.dumps(ended))


def standard(outside, word):
    streams = word in ("stream", "bad-event")
    try:
        return outside.ask(message(chat(f"{word} {SECRET}", stream=streams)), chunked=True).status
    except httpx.TransportError:
        return "cut"


def malformed():
    head = bhttp.RequestHead("POST", "https", "anywhere.example", CHAT, ())
    good, secret = message(chat(SECRET)), SECRET.encode()
    return {
        "bad json": bhttp.encode(head, b'{"model": "stand-in", "messages": %b' % secret),
        "bad utf-8": bhttp.encode(head, b'{"model": "%b\xff"}' % secret),
        "deep json": bhttp.encode(head, b'{"%b": %b1%b}' % (secret, b"[" * 99, b"]" * 99)),
        "unknown field": message(chat(**{SECRET: SECRET})),
        "unknown model": message(chat(SECRET, model=SECRET)),
        "unknown route": message(chat(SECRET), f"/{SECRET}"),
        "not binary http": secret,
        "cut binary http": good[: good.index(secret) + len(secret)],
        "bad padding": good + bytes(4) + secret,
        "bad inner field": message(chat(), fields=[("x", f"{SECRET}!")]).replace(b"!", b"\n"),
    }


def bad_seals(outside):
    inner = message(chat(SECRET))
    sealed = outside.seal(inner)[0]
    long = outside.seal(inner + bytes(40_000), chunked=True)[0]
    typed = {"content-type": f"{media.REQUEST}; from={CLIENT}"}
    return {
        "flipped bit": outside.post(sealed[:-1] + bytes([sealed[-1] ^ 1])).status_code,
        "cut seal": outside.post(long[:20_000], chunked=True).status_code,
        "challenge key": outside.ask(inner, challenge.KEY.config).status,
        "type with address": outside.http.post(
            outside.url, content=sealed, headers=typed
        ).status_code,
    }


def bad_http():
    mark = f"{OPEN}-{CLIENT}"
    post = f"POST /node-1 HTTP/1.1\r\nHost: x\r\nContent-Type: {media.REQUEST}\r\n"
    texts = {
        "outer not http": f"{mark}\r\n\r\n",
        "outer bad field": f"{post}{mark} x\r\n\r\n",
        "outer bad length": f"{post}Content-Length: {mark}\r\n\r\n",
        "outer bad chunk": f"{post}Transfer-Encoding: chunked\r\n\r\nz{mark}\r\n",
        "outer long field": f"{post}X: {mark * 200}\r\n\r\n",
        "outer path": f"GET /{mark} HTTP/1.1\r\nHost: x\r\n\r\n",
        "outer query": f"GET /node-1?{mark} HTTP/1.1\r\nHost: x\r\n\r\n",
        "outer type": f"POST /node-1 HTTP/1.1\r\nHost: x\r\nContent-Type: {mark}\r\n\r\n",
    }
    relay, ended = urlsplit(RELAY), {}
    for name, text in texts.items():
        plain = socket.create_connection((relay.hostname, relay.port), 60)
        with ssl.create_default_context().wrap_socket(plain, server_hostname=relay.hostname) as tls:
            tls.sendall(text.encode())
            ended[name] = int(tls.recv(4096).split()[1])
    with socket.create_connection((relay.hostname, relay.port), 60) as plain:
        plain.sendall(texts["outer path"].encode())
        with suppress(ConnectionError):
            plain.recv(4096)
    return ended


if __name__ == "__main__":
    main()
