"""Each provider against a stand-in for the kernel and the host. No real device is opened."""

import ctypes
import errno
import fcntl
import os
import socket
import struct
import threading
from contextlib import suppress
from pathlib import Path, PosixPath
from types import SimpleNamespace

import pytest

from underseal_gateway.evidence.providers import (
    ConfigfsTsm,
    MissingGrant,
    QuoteError,
    SevGuest,
    TdxGuest,
    sev_guest,
    tdx_guest,
)

REPORT_DATA = bytes(range(64))
TDREPORT = bytes(range(256)) * 4
QUOTE = b"quote" * 1000
SNP_REPORT = b"\x5a" * 1184


def os_error(number):
    return OSError(number, os.strerror(number))


@pytest.fixture
def device(tmp_path, monkeypatch):
    """A plain file, whose ioctls go to `device.driver`."""
    device = SimpleNamespace(path=tmp_path / "device", driver=None, calls=0)
    device.path.touch()

    def ioctl(file, request, argument):
        assert os.path.samestat(os.fstat(file.fileno()), device.path.stat())
        assert fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR
        assert isinstance(argument, bytearray)  # Python copies nothing back into `bytes`.
        device.calls += 1
        device.driver(request, argument)

    monkeypatch.setattr(fcntl, "ioctl", ioctl)
    return device


def iowr(letter, number, size):
    return 3 << 30 | size << 16 | ord(letter) << 8 | number


def tdx_driver(request, argument):
    assert (request, bytes(argument)) == (iowr("T", 1, 1088), REPORT_DATA + bytes(1024))
    argument[64:] = TDREPORT


QGS_REQUEST = (
    bytes.fromhex("00000418 0100 0000 00000000 18040000 00000000 00040000 00000000") + TDREPORT
)


def qgs_answer(major=1, kind=1, error=0, selected_id=b"", size=0, quote_size=0):
    body = selected_id + QUOTE
    sizes = len(selected_id), len(QUOTE) + quote_size
    message = struct.pack("<HHIIIII", major, 0, kind, 24 + len(body) + size, error, *sizes) + body
    return len(message).to_bytes(4, "big") + message


@pytest.fixture
def host(device, monkeypatch):
    """The quote service, at the far end of a socket pair that stands in for the vsock."""
    device.driver = tdx_driver
    ours, theirs = socket.socketpair()
    host = SimpleNamespace(answer=None, heard=None, refusal=None, done=threading.Event())

    def serve():
        with theirs, theirs.makefile("rb") as incoming, suppress(OSError):
            host.heard = incoming.read(len(QGS_REQUEST))
            host.answer(theirs)

    class Vsock(socket.socket):
        def connect(self, address):
            assert address == (2, 4050)

    def new_socket(*kind):
        assert kind == (40, socket.SOCK_STREAM)
        if host.refusal:
            raise host.refusal
        return Vsock(fileno=ours.detach())

    module = SimpleNamespace(socket=new_socket, AF_VSOCK=40, SOCK_STREAM=socket.SOCK_STREAM)
    monkeypatch.setattr(tdx_guest, "socket", module)
    thread = threading.Thread(target=serve)
    host.answer = lambda _: None
    thread.start()
    yield host
    host.done.set()
    ours.close()
    thread.join()


@pytest.mark.parametrize("selected_id", [b"", b"key id"])
def test_tdx_exchange(device, host, selected_id):
    answer = qgs_answer(selected_id=selected_id)
    host.answer = lambda s: [s.sendall(answer[at : at + 3]) for at in range(0, len(answer), 3)]
    assert TdxGuest(device.path, timeout=60).quote(REPORT_DATA) == QUOTE
    assert (host.heard, device.calls) == (QGS_REQUEST, 1)


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (b"", "hung up"),
        (qgs_answer()[:2], "hung up"),
        (qgs_answer()[:-1], "hung up"),
        (b"\xff\xff\xff\xff", "announced 4,294,967,295"),
        (b"\0\0\0\x17" + bytes(23), "announced 23"),
        (qgs_answer(error=0x12001), "error 0x12001"),
        (qgs_answer(major=2), "another kind"),
        (qgs_answer(kind=0), "another kind"),
        (qgs_answer(size=1), "do not add up"),
        (qgs_answer(quote_size=1), "do not add up"),
        (qgs_answer(quote_size=-1), "do not add up"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tdx_host_answers_badly(device, host, answer, why):
    host.answer = lambda connection: connection.sendall(answer)
    with pytest.raises(QuoteError, match=why):
        TdxGuest(device.path, timeout=60).quote(REPORT_DATA)


@pytest.mark.parametrize("drips", [False, True])
def test_tdx_host_stalls(device, host, drips):
    def stall(connection):
        connection.sendall((16000).to_bytes(4, "big"))
        while not host.done.wait(0.01):
            connection.sendall(b"\0" * drips)

    host.answer = stall
    with pytest.raises(QuoteError, match="timed out"):
        TdxGuest(device.path, timeout=0.1).quote(REPORT_DATA)


def test_tdx_names_the_grant_for_the_vsock(device, host):
    host.refusal = os_error(errno.EPERM)
    with pytest.raises(MissingGrant, match="seccomp=unconfined"):
        TdxGuest(device.path).quote(REPORT_DATA)


def sev_driver(status=0, size=1184):
    def driver(request, argument):
        assert (request, len(argument)) == (iowr("S", 0, 32), 32)
        assert argument[:8] + argument[24:] == b"\1" + bytes(15)
        source, target = struct.unpack("<QQ", argument[8:24])
        assert ctypes.string_at(source, 96) == REPORT_DATA + b"\1\0\0\0" + bytes(28)
        assert ctypes.string_at(target, 4000) == bytes(4000)
        response = struct.pack("<II", status, size) + bytes(24) + SNP_REPORT
        ctypes.memmove(target, response.ljust(4000, b"\0"), 4000)

    return driver


def test_sev_exchange(device):
    device.driver = sev_driver()
    assert SevGuest(device.path).quote(REPORT_DATA) == SNP_REPORT


def test_sev_reports_keep_their_distance_even_after_a_failure(device, monkeypatch):
    clock, asked = SimpleNamespace(now=100.0), []

    def sleep(seconds):
        clock.now += seconds

    def driver(request, argument):
        asked.append(clock.now)
        (throttled if len(asked) == 2 else sev_driver())(request, argument)

    fake = SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep)
    monkeypatch.setattr(sev_guest, "time", fake)
    device.driver, provider = driver, SevGuest(device.path)
    for idle in (0, 0.5, 0, 10):
        sleep(idle)
        with suppress(QuoteError):
            provider.quote(REPORT_DATA)
    assert asked == [100, 102, 104, 114]


def without_key(*_):
    raise os_error(errno.ENOTTY)


def throttled(_, argument):
    argument[28:32] = b"\2\0\0\0"
    raise os_error(errno.ETIMEDOUT)


@pytest.mark.parametrize(
    ("provider", "driver", "why"),
    [
        (SevGuest, sev_driver(status=0x16), "status 0x16"),
        (SevGuest, sev_driver(size=5000), "5,000 bytes"),
        (SevGuest, throttled, "firmware error 0x0, host error 0x2"),
        (SevGuest, without_key, "reboot the VM"),
        (TdxGuest, throttled, "gave no report"),
    ],
)
@pytest.mark.usefixtures("host")
def test_the_driver_fails(device, provider, driver, why):
    device.driver = driver
    with pytest.raises(QuoteError, match=why):
        provider(device.path).quote(REPORT_DATA)


@pytest.mark.parametrize(
    ("provider", "grant"), [(TdxGuest, "devices"), (SevGuest, "devices"), (ConfigfsTsm, "volumes")]
)
@pytest.mark.usefixtures("host")
def test_a_missing_grant_is_named(tmp_path, provider, grant):
    with pytest.raises(MissingGrant, match=f"No such file.*{grant}: "):
        provider(tmp_path / "absent").quote(REPORT_DATA)
    assert not (tmp_path / "absent").exists()


def configfs(tmp_path, provider, other_writes=0, failure=None):
    """A folder that answers as the kernel's does, and the list of what was done in it."""
    done = []

    class Configfs(PosixPath):
        def mkdir(self):
            done.append(("mkdir", self.name))

        def rmdir(self):
            done.append(("rmdir", self.name))

        def write_bytes(self, data):
            assert self.parent == Path(tmp_path, done[0][1])
            done.append((self.name, data))

        def read_bytes(self):
            assert self.parent == Path(tmp_path, done[0][1])
            if failure and self.name == "outblob":
                raise os_error(failure)
            generation = b"%d\n" % (sum(isinstance(d, bytes) for _, d in done) + other_writes)
            done.append((self.name, "read"))
            return {"provider": provider, "outblob": QUOTE, "generation": generation}[self.name]

    return Configfs(tmp_path), done


@pytest.mark.parametrize(
    ("provider", "extra"), [(b"tdx_guest\n", []), (b"sev_guest\n", [("privlevel", b"1")])]
)
def test_configfs_exchange(tmp_path, provider, extra):
    names = set()
    for _ in range(2):
        reports, done = configfs(tmp_path, provider)
        assert ConfigfsTsm(reports).quote(REPORT_DATA) == QUOTE
        names.add(name := done[0][1])
        assert done == [
            ("mkdir", name),
            ("provider", "read"),
            ("inblob", REPORT_DATA),
            *extra,
            ("outblob", "read"),
            ("generation", "read"),
            ("rmdir", name),
        ]
    assert len(names) == 2


@pytest.mark.parametrize(
    ("fault", "why"),
    [({"other_writes": 1}, "another process"), ({"failure": errno.EIO}, "Input/output error")],
)
def test_configfs_fails_and_leaves_no_entry(tmp_path, fault, why):
    reports, done = configfs(tmp_path, b"tdx_guest\n", **fault)
    with pytest.raises(QuoteError, match=why):
        ConfigfsTsm(reports).quote(REPORT_DATA)
    assert done[-1] == ("rmdir", done[0][1])
