"""Every packet of a host, and the layers within: TCP, TLS 1.3 and HTTP/1.1."""

import signal
import struct
import subprocess
import sys
from collections import defaultdict
from contextlib import contextmanager
from ipaddress import ip_address
from typing import NamedTuple

import h11
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA384
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from support.service import wait_until
from system.isolation.network import on

_LAST = b"the end of the capture"
_SEND_LAST = f"from socket import *; socket(type=SOCK_DGRAM).sendto({_LAST}, ('127.0.0.1', 9))"
_TCPDUMP = "setpriv --pdeathsig=KILL tcpdump -n -U -i any -y LINUX_SLL -B 32768 -Z root -w"
_APPLICATION_DATA = 23


@contextmanager
def capturing(host, path):
    command = [*on(host), *_TCPDUMP.split(), path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tcpdump:
        try:
            assert any("listening on" in line for line in tcpdump.stderr)
            yield
            subprocess.run([*on(host), sys.executable, "-c", _SEND_LAST], check=True)
            wait_until(lambda: _LAST in path.read_bytes())
        finally:
            tcpdump.send_signal(signal.SIGINT)
        assert "\n0 packets dropped by kernel" in tcpdump.stderr.read()


class Flow(NamedTuple):
    """One direction of a TCP connection."""

    source: str
    source_port: int
    target: str
    target_port: int

    @property
    def back(self):
        return Flow(self.target, self.target_port, self.source, self.source_port)


def flows(pcap):
    """The bytes of each flow, in order."""
    first, segments = {}, defaultdict(list)
    for source, target, tcp in _tcp(pcap):
        source_port, target_port, sequence, _, offset, flags = struct.unpack_from("!HHIIBB", tcp)
        flow = Flow(source, source_port, target, target_port)
        if flags & 2:  # SYN.
            first[flow] = sequence + 1
        elif payload := tcp[(offset >> 4) * 4 :]:
            segments[flow].append(((sequence - first[flow]) % 2**32, payload))
    streams = defaultdict(bytearray)
    for flow, pieces in segments.items():
        for start, payload in sorted(pieces):
            assert start <= len(streams[flow]), "a packet is missing"
            streams[flow][start : start + len(payload)] = payload
    return {flow: bytes(stream) for flow, stream in streams.items()}


def beneath_tls(streams, key_log):
    """What the ends of each TLS connection read. A record that does not open is an error."""
    secrets = {}
    for line in key_log.splitlines():
        if not line.startswith("#"):
            label, client_random, secret = line.split()
            secrets[label, bytes.fromhex(client_random)] = bytes.fromhex(secret)
    opened = {}
    for flow, stream in streams.items():
        random = stream[11:43]
        if ("CLIENT_TRAFFIC_SECRET_0", random) in secrets:
            for side, each in ("CLIENT", flow), ("SERVER", flow.back):
                labels = f"{side}_HANDSHAKE_TRAFFIC_SECRET", f"{side}_TRAFFIC_SECRET_0"
                opened[each] = _open(streams[each], [secrets[label, random] for label in labels])
    return opened


def requests(stream):
    """The head and body of each request in a stream of valid HTTP."""
    while stream:
        parser, body = h11.Connection(h11.SERVER), b""
        parser.receive_data(stream)
        head = parser.next_event()
        while isinstance(event := parser.next_event(), h11.Data):
            body += event.data
        yield head, body
        stream = parser.trailing_data[0]


def _tcp(pcap):
    offset = 24
    while offset < len(pcap):
        size, original_size = struct.unpack_from("=II", pcap, offset + 8)
        assert size == original_size
        frame = pcap[offset + 16 : offset + 16 + size]
        offset += 16 + size
        protocol, ip = frame[14:16], frame[16:]
        if protocol == b"\x08\x00" and ip[9] == 6:
            yield str(ip_address(ip[12:16])), str(ip_address(ip[16:20])), ip[(ip[0] & 15) * 4 :]
        elif protocol == b"\x86\xdd" and ip[6] == 6:
            yield str(ip_address(ip[8:24])), str(ip_address(ip[24:40])), ip[40:]


def _open(stream, secrets):
    """RFC 8446, sections 5.2 and 7.3, for TLS_AES_256_GCM_SHA384, which OpenSSL prefers."""
    plaintext, count = b"", 0
    while stream:
        end = 5 + int.from_bytes(stream[3:5])
        header, record, stream = stream[:5], stream[5:end], stream[end:]
        if header[0] != _APPLICATION_DATA:
            continue
        try:
            inner = _open_record(secrets[0], count, header, record)
        except InvalidTag:  # The handshake is over.
            secrets, count = secrets[1:], 0
            inner = _open_record(secrets[0], count, header, record)
        count += 1
        if inner[-1] == _APPLICATION_DATA:
            plaintext += inner[:-1]
    return plaintext


def _open_record(secret, count, header, record):
    def expand(label, size):
        info = struct.pack("!HB", size, len(label)) + label + b"\0"
        return HKDFExpand(SHA384(), size, info).derive(secret)

    nonce = (int.from_bytes(expand(b"tls13 iv", 12)) ^ count).to_bytes(12)
    return AESGCM(expand(b"tls13 key", 32)).decrypt(nonce, record, header).rstrip(b"\0")
