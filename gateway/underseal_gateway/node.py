"""What the node is right now: its keys, its backends, and the evidence that vouches for them."""

import asyncio
import secrets
import time
from collections.abc import Callable, Mapping

from underseal_core.errors import Refusal
from underseal_core.protocol.evidence import RUN_SIZE, Evidence, NonceProof, Statement
from underseal_core.protocol.gateway_config import (
    ENV_BACKEND_API_KEY,
    ENV_SPENT_STORE,
    GatewayConfig,
)
from underseal_core.schema import digest, to_json
from underseal_gateway import settings
from underseal_gateway.backends.leases import Leases
from underseal_gateway.backends.routing import Backends
from underseal_gateway.evidence.attester import Attester, Platform
from underseal_gateway.evidence.challenges import Challenges
from underseal_gateway.evidence.keys import Keys
from underseal_gateway.evidence.log import Log
from underseal_gateway.evidence.withdrawal import Withdrawal
from underseal_gateway.tokens.redeemer import Redeemer


class GatewayNode:
    def __init__(
        self, config: GatewayConfig, platform: Platform, environment: Mapping[str, str]
    ) -> None:
        self.config = config
        self.environment = settings.read(config, environment, platform.user_config)
        self.hop = settings.hop(config.listen, self.environment)
        self.roots = platform.roots
        backend_api_key = self.environment.get(ENV_BACKEND_API_KEY)
        spent_store = self.environment.get(ENV_SPENT_STORE)
        self.models = {model.name: model.published() for model in config.models}
        self.prompt_bytes = {model.name: model.prompt_bytes for model in config.models}
        self.keys = Keys()
        self.leases = Leases()
        # A key stands for the backends that its clients verified, so it goes when one changes.
        self.backends = Backends(config, platform, backend_api_key, self.keys.replace)
        self.attester = Attester(config, platform)
        self.log = Log(config.log)
        self.redeemer = (
            Redeemer(config.tokens, spent_store, config.log.key) if config.tokens else None
        )
        self.challenges = Challenges(self.attest)
        self._vendors = platform.vendors
        self._run = secrets.token_bytes(RUN_SIZE)

    async def start(self) -> None:
        await self.attester.start()
        await self.log.refresh()
        await self.backends.refresh()
        if self.redeemer:
            await self.redeemer.start()
        machine, boot = self.attester.machine(), self.attester.boot.claim
        self.withdrawal = Withdrawal(machine, boot, self.keys.replace)
        self.withdrawn()
        self._began = time.monotonic()

    def withdrawn(self) -> Refusal | None:
        """Returns the refusal for prompts, unless the newest manifest lists this node."""
        return self.withdrawal.refusal(self.log.manifest, self.backends.evidence())

    async def maintain(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for part in (self.attester, self.log, self.backends, self.challenges):
                tasks.create_task(part.maintain())
            while True:
                await asyncio.sleep(1)
                self.keys.age()
                self.leases.expire()
                self.withdrawn()

    async def close(self) -> None:
        """Closes every part, even if it is cancelled on the way or one of them fails."""
        self.backends.close()
        try:
            await self._vendors.aclose()
        finally:
            if self.redeemer:
                await self.redeemer.close()

    async def attest(self, nonce_root: bytes) -> Callable[[NonceProof], Evidence]:
        await self.backends.recheck()
        # Nothing is awaited until the statement is made, so keys and backends are of one moment.
        self.withdrawn()
        newest, *retiring = self.keys.live
        backends, gpu = self.backends.evidence(), self.attester.gpu
        statement = to_json(
            Statement(
                version=2,
                keys=newest.configs,
                expires=newest.expires,
                retiring=tuple(digest(generation.configs) for generation in retiring),
                models=self.backends.models(),
                backends={name: digest(b.boot_quote.raw) for name, b in backends.items()},
                boot_quote=digest(gpu.boot_quote.raw) if gpu else None,
                run=self._run,
                age=int(1000 * (time.monotonic() - self._began)),
            )
        )
        quote = await self.attester.attest(statement, nonce_root)
        boot, log = self.attester.boot.claim, self.log.evidence
        return lambda proof: Evidence(2, statement, quote, boot, log, gpu, backends, proof)
