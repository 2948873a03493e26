"""A service made of the real commands, each in a process, with TLS on both hops.

Only the hardware, its vendors and the model are simulated: see `simulated.py`.
"""

import os
import signal
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import msgspec
import tomli_w
import trustme
from msgspec.structs import replace

from support.data import ROOT
from support.service import wait_until
from underseal_core.protocol import gateway_config as names
from underseal_core.protocol.constants import GATEWAY_PATH
from underseal_core.protocol.gateway_config import GatewayConfig, HardwareConfig, LogConfig
from underseal_core.schema import to_json
from underseal_core.tlog.policy import Party
from underseal_core.verify.witnesses import policy_of
from underseal_publisher.compose.generate import _without_none
from underseal_publisher.log import service_file
from underseal_publisher.log.publisher import Publisher
from underseal_publisher.witness.witness import Witness
from underseal_sandbox import prepare
from underseal_sandbox.plan import SandboxOptions, model_of
from underseal_sandbox.ports import reserved

BIN = Path(sys.executable).parent


class Deployment:
    """`model` is the module that serves the model, given an address and the folder.

    `prefix` gives the words to put before a party's command. A party is ready once it has
    printed a line. With `witness`, clients need a witness that runs as a process of its own.
    """

    def __init__(
        self,
        folder,
        model,
        *,
        relay_host="127.0.0.1",
        node_host="127.0.0.1",
        prefix=lambda name: [],
        environment=(),
        witness=False,
        max_age=3600,
        model_name="stand-in",
        **options,
    ):
        self.folder, self.running = folder, {}
        self.relay_host, self.node_host = relay_host, node_host
        self._prefix, self._output_at_start = prefix, {}
        self._ports = ExitStack()
        plan = self.plan = self._ports.enter_context(
            prepare.prepared(folder, SandboxOptions(model=model_name, **options))
        )
        for name in ["metrics", "witness", *(f"attest-{node}" for node in plan.nodes)]:
            plan.ports[name] = self._ports.enter_context(reserved())
        plan.path("plan.json").write_bytes(to_json(plan))
        self.publisher = Publisher(plan.path("publisher"))
        self.service = self.publisher.service_path
        self.relay_url = f"https://{self.address('relay')}"
        self.environment = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(ROOT / "tests"),
            "PYTHONDONTWRITEBYTECODE": "1",
            "HOME": str(folder),
            "TMPDIR": str(folder),
            **self._certify(),
            names.ENV_RELAY_CREDENTIAL: "anyone",
            **dict(environment),
        }
        self._publish(witness, max_age)
        self._configure()

        python, publisher = (sys.executable, "-m"), BIN / "underseal-publisher"
        self.commands = {
            "hardware": [*python, "support.simulated", folder],
            **{
                name: [*python, model, plan.listen(name), folder]
                for name in map(self._model_of, plan.nodes)
            },
            "relay": [BIN / "underseal-relay", "--config", "relay.toml"],
            "log": [publisher, "serve", "--dir", "publisher", "--listen", plan.listen("log")],
        }
        if witness:
            listen = ("--listen", plan.listen("witness"))
            self.commands["witness"] = [publisher, "witness", "serve", "--dir", "witness", *listen]
        if plan.options.remote:
            self.commands["backend"] = [*python, "underseal_sandbox.processes", folder, "backend"]
        for node in plan.nodes:
            self.commands[node] = [*python, "support.simulated", folder, node]

    def __enter__(self):
        try:
            self.start(*(name for name in self.commands if name not in self.plan.nodes))
            self.start(*self.plan.nodes)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in list(self.running):
            self.kill(name)
        self._ports.close()

    def address(self, name):
        host = self.relay_host if name == "relay" else self.node_host
        port = self.plan.ports[name]
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def tls(self):
        return ssl.create_default_context(cafile=self.folder / "ca.crt")

    def output(self, name):
        path = self.folder / f"{name}.out"
        return path.read_bytes() if path.exists() else b""

    def spawn(self, name):
        self._output_at_start[name] = len(self.output(name))
        with (self.folder / f"{name}.out").open("ab") as output:
            self.running[name] = subprocess.Popen(
                # No party outlives the test, however that ends.
                ["setpriv", "--pdeathsig=KILL", *self._prefix(name), *self.commands[name]],
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
            )

    def ready(self, name):
        said = self.output(name)[self._output_at_start[name] :]
        assert self.running[name].poll() is None, f"{name} ended: {said.decode()}"
        return any(word in said for word in (b"ready", b"serving", b"relay at"))

    def start(self, *parties):
        for name in parties:
            self.spawn(name)
        deadline = time.monotonic() + 180
        while not all(map(self.ready, parties)):
            assert time.monotonic() < deadline, f"one of {parties} did not start"
            time.sleep(0.05)

    def reload_relay(self):
        before = self.output("relay").count(b"reload")
        self.running["relay"].send_signal(signal.SIGHUP)
        wait_until(lambda: self.output("relay").count(b"reload") > before)
        return self.output("relay").split()[-1].decode()

    def kill(self, name):
        with self.running.pop(name) as process:
            process.kill()

    def _model_of(self, node):
        return model_of(node) if self.plan.options.own_models else "model"

    def certify_relay(self, **validity):
        relay = self.authority.issue_cert(self.relay_host, **validity)
        relay.cert_chain_pems[0].write_to_path(self.folder / "relay.crt")
        relay.private_key_pem.write_to_path(self.folder / "relay.key")

    def _certify(self):
        authority = self.authority = trustme.CA()
        authority.cert_pem.write_to_path(self.folder / "ca.crt")
        self.certify_relay()
        node = authority.issue_cert(self.node_host)
        return {
            "SSL_CERT_FILE": str(self.folder / "ca.crt"),
            names.ENV_TLS_CERTIFICATE: node.cert_chain_pems[0].bytes().decode(),
            names.ENV_TLS_KEY: node.private_key_pem.bytes().decode(),
        }

    def _publish(self, witness, max_age):
        service = self.publisher.service()
        trust = replace(service.log, max_age=max_age)
        if witness:
            outside = Witness.create(self.folder / "witness", "witness.invalid")
            outside.add_log(self.publisher.vkey)
            policy = policy_of(trust)
            parties = [*policy.witnesses.values(), Party(outside.key, self.plan.url("witness"))]
            text = service_file.policy_text(policy.logs[0], parties, len(parties))
            trust = replace(trust, policy=text)
        service = replace(service, relay=self.relay_url, log=trust)
        self.service.write_bytes(service_file.render(service))

    def _configure(self):
        plan = self.plan
        relay = {
            "version": 1,
            "listen": self.address("relay"),
            "metrics_listen": plan.listen("metrics"),
            "rate": 1_000_000,  # The rate limit does its work, but every client has one address.
            "tls": {"certificate": "relay.crt", "key": "relay.key"},
            "nodes": {node: f"https://{self.address(node)}{GATEWAY_PATH}" for node in plan.nodes},
        }
        plan.path("relay.toml").write_text(tomli_w.dumps(relay))
        for node in plan.nodes:
            attest_url = f"https://{plan.listen(f'attest-{node}')}"
            model = prepare.model_config(plan)
            if plan.options.own_models:
                model = replace(model, api_url=plan.url(model_of(node)))
            config = GatewayConfig(
                version=1,
                listen=self.address(node),
                hardware=HardwareConfig("configfs-tsm", attest_url, plan.options.own_gpu),
                log=LogConfig(plan.url("log"), self.publisher.vkey),
                models=(model,),
                policy=prepare.factory_of(plan).policy,
            )
            plan.path(f"{node}.toml").write_text(
                tomli_w.dumps(_without_none(msgspec.to_builtins(config)))
            )
