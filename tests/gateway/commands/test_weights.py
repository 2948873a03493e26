import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support import wire
from underseal_core.errors import (
    ConfigError,
    FormatError,
    NetworkError,
    StateError,
    TooLarge,
    VerificationError,
)
from underseal_gateway.commands import weights
from underseal_gateway.commands.weights import fetch_weights

GGUF = b"GGUF" + bytes(range(256)) * 1024
HUB_FIELDS = ("files", "requests", "mishaps", "ranges", "on_request")


def sha256(data):
    return hashlib.sha256(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        start = int(self.headers.get("range", "bytes=0-")[6:-1])
        hub.requests.append((self.path, start))
        hub.on_request()
        mishap = hub.mishaps.pop(0) if hub.mishaps else None
        start = start if hub.ranges else 0
        body = hub.files.get(self.path, b"")[start:]
        if self.path.startswith("/moved/"):
            self.send_response(302)
            self.send_header("location", hub.elsewhere or self.path.removeprefix("/moved"))
        elif mishap == "busy":
            self.send_response(503)
        else:
            self.send_response(404 if self.path not in hub.files else 206 if start else 200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:1000] if mishap == "cut" else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr(weights, "PAUSES", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files = {"/m.gguf": GGUF}
        server.requests, server.mishaps, server.ranges = [], [], True
        server.on_request, server.elsewhere = lambda: None, None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def into(tmp_path):
    (tmp_path / "weights").mkdir()
    return tmp_path / "weights"


def contents(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def fetch_gguf(hub, into, path="/m.gguf"):
    fetch_weights("llama.cpp", hub.url + path, sha256(GGUF), into)


def test_a_gguf_is_fetched_through_a_redirect(hub, into):
    fetch_gguf(hub, into, "/moved/m.gguf")
    assert contents(into) == {"model.gguf": GGUF}


def test_a_vision_models_second_file_is_fetched_and_checked(hub, into):
    hub.files["/p.gguf"] = b"GGUF eyes"
    first = "llama.cpp", f"{hub.url}/m.gguf", sha256(GGUF), into
    with pytest.raises(VerificationError):
        fetch_weights(*first, projector=(f"{hub.url}/p.gguf", sha256(b"other")))
    fetch_weights(*first, projector=(f"{hub.url}/p.gguf", sha256(b"GGUF eyes")))
    assert contents(into) == {"model.gguf": GGUF, "mmproj.gguf": b"GGUF eyes"}
    weights.check_weights("llama.cpp", sha256(GGUF), into, projector=sha256(b"GGUF eyes"))
    for projector, error in (("", StateError), (sha256(b"other"), VerificationError)):
        with pytest.raises(error, match="mmproj"):
            weights.check_weights("llama.cpp", sha256(GGUF), into, projector=projector)


def test_other_bytes_are_refused_and_not_kept(hub, into):
    hub.files["/m.gguf"] = GGUF + b"!"
    with pytest.raises(VerificationError, match=f"has SHA-256 {sha256(GGUF + b'!')}"):
        fetch_gguf(hub, into)
    assert contents(into) == {}


def test_good_weights_from_an_earlier_boot_need_no_network(hub, into):
    (into / "model.gguf").write_bytes(GGUF)
    (into / weights.PARTIAL).write_bytes(b"left by a crash")
    fetch_gguf(hub, into)
    assert hub.requests == []
    assert contents(into) == {"model.gguf": GGUF}


def test_altered_weights_from_an_earlier_boot_are_replaced(hub, into):
    (into / "model.gguf").write_bytes(GGUF[:-1] + b"!")
    fetch_gguf(hub, into)
    assert contents(into) == {"model.gguf": GGUF}


def test_altered_weights_are_gone_even_if_the_fetch_fails(hub, into):
    (into / "model.gguf").write_bytes(b"altered")
    with pytest.raises(NetworkError, match="status 404"):
        fetch_gguf(hub, into, "/absent")
    assert contents(into) == {}
    assert len(hub.requests) == 1


@pytest.mark.parametrize("extra", ["adapter.gguf", ".hidden", "deep/er/template.jinja"])
def test_an_extra_file_is_refused_and_left_alone(hub, into, extra):
    (into / "model.gguf").write_bytes(GGUF)
    (into / extra).parent.mkdir(parents=True, exist_ok=True)
    (into / extra).write_bytes(b"x")
    with pytest.raises(StateError, match="no part of the weights"):
        fetch_gguf(hub, into)
    assert (into / extra).exists()


def test_a_link_is_refused_though_it_leads_to_the_right_bytes(hub, into, tmp_path):
    (tmp_path / "elsewhere").write_bytes(GGUF)
    (into / "model.gguf").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(StateError, match="not a plain file"):
        fetch_gguf(hub, into)


def test_a_pipe_is_refused_without_being_opened(hub, into):
    os.mkfifo(into / "model.gguf")
    with pytest.raises(StateError, match="not a plain file"):
        fetch_gguf(hub, into)


def test_a_cut_download_resumes_and_is_never_seen_half_done(hub, into):
    seen = []
    hub.on_request = lambda: seen.append((into / "model.gguf").exists())
    hub.mishaps = ["cut", "busy", "cut", "cut"]
    fetch_gguf(hub, into)
    assert [start for _, start in hub.requests] == [0, 1000, 1000, 2000, 3000]
    assert not any(seen)
    assert contents(into) == {"model.gguf": GGUF}


def test_a_resumed_download_keeps_its_place_through_a_redirect(hub, into):
    hub.mishaps = [None, "cut"]
    fetch_gguf(hub, into, "/moved/m.gguf")
    assert hub.requests[-1] == ("/m.gguf", 1000)
    assert contents(into) == {"model.gguf": GGUF}


def test_a_redirect_out_of_http_is_not_followed(hub, into, tmp_path):
    (tmp_path / "local").write_bytes(GGUF)
    ftp = f"ftp://127.0.0.1:{hub.server_port}/m.gguf"
    for hub.elsewhere in ((tmp_path / "local").as_uri(), ftp):
        with pytest.raises(NetworkError, match=r"status 302|unknown url type"):
            fetch_gguf(hub, into, "/moved/m.gguf")


def test_a_server_with_an_untrusted_certificate_is_refused(hub, into, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as secure:
        vars(secure).update({name: getattr(hub, name) for name in HUB_FIELDS})
        secure.socket = wire.identity().server.wrap_socket(secure.socket, server_side=True)
        secure.url = f"https://127.0.0.1:{secure.server_port}"
        threading.Thread(target=secure.serve_forever, args=(0.01,), daemon=True).start()
        with pytest.raises(NetworkError, match="CERTIFICATE_VERIFY_FAILED"):
            fetch_gguf(secure, into)
        (tmp_path / "ca.crt").write_bytes(wire.identity().authority)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.crt"))
        fetch_gguf(secure, into)
        secure.shutdown()
    assert contents(into) == {"model.gguf": GGUF}


def test_a_server_without_ranges_is_read_from_the_start(hub, into):
    hub.mishaps, hub.ranges = ["cut"], False
    fetch_gguf(hub, into)
    assert contents(into) == {"model.gguf": GGUF}


@pytest.mark.parametrize("mishap", ["busy", "cut"])
def test_it_gives_up_when_attempts_bring_nothing_new(hub, into, mishap):
    hub.mishaps, hub.ranges = [mishap] * 10, False
    with pytest.raises(NetworkError, match="cannot fetch"):
        fetch_gguf(hub, into)
    assert len(hub.requests) == 3
    assert contents(into) == {}


def test_bad_options_are_named(hub, into):
    with pytest.raises(ConfigError, match="--sha256"):
        fetch_weights("llama.cpp", hub.url, "abc", into)
    with pytest.raises(ConfigError, match="--url"):
        fetch_weights("llama.cpp", "m.gguf", sha256(GGUF), into)
    (into / "file").touch()
    with pytest.raises(StateError, match="cannot keep the weights"):
        fetch_gguf(hub, into / "file")


FOLDER = {"config.json": b"{}", "model.safetensors": GGUF, "1_Pooling/a b.json": b"[]"}
LISTING = "".join(f"{sha256(data)}  {path}\n" for path, data in sorted(FOLDER.items()))


def fetch_folder(hub, into, listing=LISTING, digest=None):
    digest = digest or sha256(listing.encode())
    fetch_weights("vllm", f"{hub.url}/repo/", digest, into, files=listing)


def test_every_file_of_a_folder_is_checked(hub, into):
    hub.files = {f"/repo/{path.replace(' ', '%20')}": data for path, data in FOLDER.items()}
    fetch_folder(hub, into)
    assert contents(into) == FOLDER

    (into / "config.json").write_bytes(b"altered")
    hub.files["/repo/config.json"] = b"altered"
    with pytest.raises(VerificationError, match=r"config\.json"):
        fetch_folder(hub, into)


def test_the_listing_must_have_the_models_digest(hub, into):
    with pytest.raises(ConfigError, match="--files must be the listing"):
        fetch_folder(hub, into, digest=sha256(b"another"))


@pytest.mark.parametrize("path", ["../out", "/out", "a/../../out", ".partial", "config.json", ""])
def test_a_listed_path_is_new_and_stays_in_the_folder(hub, into, path):
    with pytest.raises(ConfigError, match="line 4 of --files"):
        fetch_folder(hub, into, f"{LISTING}{sha256(b'')}  {path}\n")
    assert hub.requests == []


def ollama_model(hub):
    blobs = [{"digest": f"sha256:{sha256(data)}", "size": len(data)} for data in (b"{}", GGUF)]
    manifest = json.dumps({"schemaVersion": 2, "config": blobs[0], "layers": blobs[1:]}).encode()
    hub.files = {f"/v2/smol/blobs/sha256:{sha256(data)}": data for data in (b"{}", GGUF)}
    hub.files["/v2/smol/manifests/1b"] = manifest
    return manifest


def fetch_ollama(hub, into, manifest, name="smol:1b"):
    fetch_weights("ollama", f"{hub.url}/v2/smol/manifests/1b", sha256(manifest), into, name)


def test_an_ollama_model_is_laid_out_as_ollama_reads_it(hub, into):
    manifest = ollama_model(hub)
    fetch_ollama(hub, into, manifest)
    assert contents(into) == {
        "manifests/registry.ollama.ai/library/smol/1b": manifest,
        f"blobs/sha256-{sha256(b'{}')}": b"{}",
        f"blobs/sha256-{sha256(GGUF)}": GGUF,
    }
    hub.files = {}  # The tag moves on, and the node still boots.
    fetch_ollama(hub, into, manifest)


def test_the_blobs_are_found_from_the_manifests_address(hub, into):
    hub.files["/smol.json"] = manifest = ollama_model(hub)
    with pytest.raises(ConfigError, match="must end in /manifests/"):
        fetch_weights("ollama", f"{hub.url}/smol.json", sha256(manifest), into, "smol:1b")


def test_a_moved_tag_is_refused(hub, into):
    manifest = ollama_model(hub)
    hub.files["/v2/smol/manifests/1b"] += b" "
    with pytest.raises(VerificationError, match="manifests/1b"):
        fetch_ollama(hub, into, manifest)


@pytest.mark.parametrize(
    ("blob", "error"),
    [(GGUF[::-1], VerificationError), (GGUF * 2, TooLarge)],
    ids=["other", "longer"],
)
def test_a_blob_must_be_what_the_manifest_says(hub, into, blob, error):
    manifest = ollama_model(hub)
    hub.files[f"/v2/smol/blobs/sha256:{sha256(GGUF)}"] = blob
    with pytest.raises(error):
        fetch_ollama(hub, into, manifest)


def test_a_blobs_digest_cannot_be_a_path(hub, into):
    manifest = ollama_model(hub).replace(sha256(GGUF).encode(), b"/../../out")
    hub.files["/v2/smol/manifests/1b"] = manifest
    with pytest.raises(FormatError, match="Ollama manifest"):
        fetch_ollama(hub, into, manifest)


@pytest.mark.parametrize("name", ["smol", "../smol:1b", "smol:..", ""])
def test_an_ollama_name_cannot_be_a_path(hub, into, name):
    with pytest.raises(ConfigError, match="model:tag"):
        fetch_ollama(hub, into, ollama_model(hub), name)


def test_only_a_check_that_passes_leaves_the_mark_of_this_boot(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "BOOT_ID", tmp_path / "boot_id")
    weights.BOOT_ID.write_text("one\n")
    arguments = "llama.cpp", f"{hub.url}/m.gguf", sha256(GGUF), tmp_path / "weights"
    fetch_weights(*arguments, mark_boot=True)
    assert {path.name for path in arguments[-1].iterdir()} == {".checked-one", "model.gguf"}

    (tmp_path / "weights/model.gguf").write_bytes(b"changed")
    hub.files["/m.gguf"] = b"changed"
    with pytest.raises(VerificationError):
        fetch_weights(*arguments, mark_boot=True)
    assert list(arguments[-1].iterdir()) == []
