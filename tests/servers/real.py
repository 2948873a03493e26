"""Starts llama.cpp, Ollama or vLLM with the options of a node's file, on the tiny model."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from support import llama
from support.data import ROOT
from underseal_core.node_file.common.layout import STACK
from underseal_core.node_file.common.servers import PROFILES, is_flag
from underseal_sandbox.ports import reserved

SERVERS = ("llama.cpp", "ollama", "vllm")
MODEL = "tiny:1"
CONTEXT = 4096
SLOTS = 4
HERE = Path(__file__).parent
INSTALLED = ROOT / ".cache/servers"
TINY = INSTALLED / "tiny"
TINIER = INSTALLED / "tinier"  # With a twelfth of the tokens.

_PROGRAMS = {
    "llama.cpp": [llama.SERVER],
    "ollama": [INSTALLED / "ollama/bin/ollama", "serve"],
    "vllm": [INSTALLED / "vllm/bin/vllm", "serve"],
}
_MODELFILE = '''FROM {}
TEMPLATE """{{{{ range .Tools }}}}{{{{ .Function.Name }}}} {{{{ end }}}}
{{{{- range .Messages }}}}<|im_start|>{{{{ .Role }}}}
{{{{ .Content }}}}<|im_end|>
{{{{ end }}}}<|im_start|>assistant
"""
PARAMETER num_thread 1
'''


def _own_options(server, port, home, weights):
    listening = {"--host": "127.0.0.1", "--port": port}
    if server == "llama.cpp":
        return listening | {
            "--model": weights / "model.gguf",
            "--alias": MODEL,
            "--threads": 1,
            "--parallel": SLOTS,
            "--ctx-size": SLOTS * CONTEXT,
            "--chat-template-file": HERE / "tools.jinja",
            "--metrics": None,
        }
    if server == "ollama":
        return {
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_MODELS": home,
            "OLLAMA_CONTEXT_LENGTH": CONTEXT,
        }
    return listening | {
        "--served-model-name": MODEL,
        "--max-model-len": CONTEXT,
        "--chat-template": HERE / "tools.jinja",
        "--enable-auto-tool-choice": None,
        "--tool-call-parser": "hermes",
        "--enforce-eager": None,
        "--worker-cls": "vllm_worker.Worker",
        "PYTHONPATH": HERE,
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_HOST_IP": "127.0.0.1",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": 1,
        "USER": "model",
    }


class Server:
    """One server's process. `options` are added to a node's, and False takes one away."""

    def __init__(self, server, port, home, options, weights):
        self.name = server
        self.origin = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(
            base_url=self.origin, trust_env=False, timeout=120, headers={"connection": "close"}
        )
        self.log = Path(home, "log")
        self._read = 0
        self._command = [*_PROGRAMS[server], *[weights] * (server == "vllm")]
        if server != "vllm":
            self._command[:0] = ["prlimit", f"--stack={STACK}"]
        self._weights = weights
        self._environment = {"HOME": home, "TMPDIR": home, "PATH": "/usr/bin:/bin"}
        given = {
            **PROFILES[server].required,
            **_own_options(server, port, home, weights),
            **options,
        }
        for option, value in given.items():
            if value is not False and is_flag(option):
                self._command += [option] if value is None else [option, str(value)]
            elif value is not False:
                self._environment[option] = str(value)

    def start(self):
        if not llama.is_alone():
            raise RuntimeError("model servers call home, so run them through `make servers`")
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command, env=self._environment, stdout=log, stderr=log, start_new_session=True
            )
        deadline = time.monotonic() + 600
        while not self._answers():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{self.name} did not start:\n{self.said()}")
            time.sleep(0.1)
        if self.name == "ollama":
            self._create()

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def said(self):
        return self.log.read_text(errors="replace")[-6000:]

    def dropped_grammar(self):
        """Whether, since the last call, it could not compile a grammar and went on without."""
        with self.log.open("rb") as log:
            log.seek(self._read)
            said, self._read = log.read(), log.tell()
        return b"error parsing grammar" in said

    def processes(self):
        """Returns the ids of its living processes. Ollama replaces a dead runner by itself."""
        found = set()
        for path in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                state, _, _, session, *_ = path.read_text().rpartition(")")[2].split()
                if int(session) == self.process.pid and state != "Z":
                    found.add(int(path.parent.name))
        return found

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    def _answers(self):
        with suppress(httpx.TransportError):
            return self.http.get("/" if self.name == "ollama" else "/health").is_success
        return False

    def _create(self):
        file = self.log.with_name("Modelfile")
        file.write_text(_MODELFILE.format(self._weights / "model.gguf"))
        command = [_PROGRAMS["ollama"][0], "create", MODEL, "--file", file]
        subprocess.run(command, env=self._environment, check=True, capture_output=True)
        self.http.post("/api/generate", json={"model": MODEL}).raise_for_status()  # Loads it.


@contextmanager
def serve(server, options=(), weights=TINY):
    with reserved() as port, TemporaryDirectory() as home:
        running = Server(server, port, home, dict(options), weights)
        with running.http:
            try:
                running.start()
                yield running
            finally:
                if hasattr(running, "process"):
                    running.stop()
