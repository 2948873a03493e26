"""Spent tokens of a fleet, in one Valkey (or Redis) server."""

import asyncio
import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from valkey.asyncio import BlockingConnectionPool, Connection, SSLConnection, Valkey
from valkey.asyncio.retry import Retry
from valkey.backoff import NoBackoff
from valkey.exceptions import AuthenticationError, ResponseError, ValkeyError

from underseal_core.errors import ConfigError, StateError
from underseal_core.protocol.gateway_config import ENV_SPENT_STORE
from underseal_core.protocol.token_keys import TokenKey
from underseal_gateway.tokens.store import TokenState

_TIMEOUT = 5
_CONNECTIONS = 32
# The address is unmeasured, so it can name a TCP host and nothing else: no path, and no option.
_ADDRESS = re.compile(
    r"(?:valkey|redis)(?P<tls>s?)://(?:[^/?#]*@)?(?:[\w.-]{1,253}|\[[0-9a-f:.]+\])(?::\d{1,5})?"
    r"(?:/(?P<database>\d{0,9}))?",
    re.ASCII | re.IGNORECASE,
)

# KEYS[1] maps each key's id to its serial or to "retired". A key's tokens are a sorted set with
# equal scores, which is ordered by digest; a small plain set would keep the order of arrival.
_SPEND = """
redis.call('HSETNX', KEYS[1], ARGV[1], ARGV[2])
if redis.call('HGET', KEYS[1], ARGV[1]) == 'retired' then return -1 end
return redis.call('ZADD', KEYS[2], 'NX', 0, ARGV[3])
"""
_PEEK = """
if redis.call('HGET', KEYS[1], ARGV[1]) == 'retired' then return -1 end
return redis.call('ZSCORE', KEYS[2], ARGV[2]) and 0 or 1
"""
# A full server refuses a script whose first write takes memory, but never stops one halfway.
_RETIRE = """
redis.call('UNLINK', KEYS[2])
return redis.call('HSET', KEYS[1], ARGV[1], 'retired')
"""


class ValkeyStore:
    def __init__(self, address: str) -> None:
        try:
            parts, plain = urlsplit(address), _ADDRESS.fullmatch(address)
            port = parts.port or 6379
            if plain is None:
                raise ValueError
        except ValueError:
            raise ConfigError(
                f"{ENV_SPENT_STORE} (on dstack, spent_store) must look like "
                "valkeys://[user:password@]host[:port][/database]"
            ) from None
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        self._login = [user, password] if user else [password] if password else []
        self._database = int(plain["database"] or 0)
        # By default the library accepts a trusted certificate for any name.
        tls: dict[str, Any] = {"connection_class": SSLConnection, "ssl_check_hostname": True}
        pool = BlockingConnectionPool(
            host=parts.hostname,
            port=port,
            max_connections=_CONNECTIONS,
            timeout=None,
            # A repeat of a command that did arrive would report a fresh token as spent.
            retry=Retry(NoBackoff(), 0),
            lib_name=None,
            lib_version=None,
            valkey_connect_func=self._greet,
            **(tls if plain["tls"] else {}),
        )
        self._server = Valkey.from_pool(pool)

    async def _greet(self, connection: Connection) -> None:
        """Logs in on a new connection, once the peer has answered a fixed word as a store does.

        The operator chooses the host and the password. Sent first, a password could carry an HTTP
        request to the model server, or to anything else that only this VM can reach.
        """
        try:
            await connection.on_connect()  # It was given nothing to send.
            await connection.send_command("PING")
            with suppress(AuthenticationError, ResponseError):
                await connection.read_response(disconnect_on_error=False)
            for command in (("AUTH", *self._login), ("SELECT", self._database)):
                if any(command[1:]):
                    await connection.send_command(*command)
                    await connection.read_response()
        except BaseException:
            await connection.disconnect(nowait=True)  # Or the pool would take it as greeted.
            raise

    async def start(self) -> None:
        memory = await self._call("INFO", "memory")
        if str(memory.get("maxmemory_policy")).startswith("allkeys"):
            raise ConfigError(
                "the spent store forgets tokens when it is full; set its maxmemory-policy to "
                "noeviction"
            )

    async def spend(self, scope: bytes, key: TokenKey, digest: bytes) -> TokenState:
        return _outcome(await self._run(_SPEND, scope, key.id.hex(), key.serial, digest))

    async def peek(self, scope: bytes, key: TokenKey, digest: bytes) -> TokenState:
        return _outcome(await self._run(_PEEK, scope, key.id.hex(), digest))

    async def retire(self, scope: bytes, below: int) -> None:
        for key_id, serial in (await self._call("HGETALL", _name(scope, "keys"))).items():
            if serial.isdigit() and int(serial) < below:
                await self._run(_RETIRE, scope, key_id.decode())

    async def close(self) -> None:
        await self._server.aclose()

    async def _run(self, script: str, scope: bytes, key_id: str, *arguments: int | bytes) -> Any:
        names = _name(scope, "keys"), _name(scope, key_id)
        return await self._call("EVAL", script, len(names), *names, key_id, *arguments)

    async def _call(self, *command: str | int | bytes) -> Any:
        try:
            async with asyncio.timeout(_TIMEOUT):
                return await self._server.execute_command(*command)  # type: ignore[no-untyped-call]
        except (ValkeyError, OSError, ValueError) as error:
            # The library's own message can hold the address, and that a password.
            raise StateError(f"the spent store failed ({type(error).__name__})") from None


def _outcome(answer: Any) -> TokenState:
    if answer not in tuple(TokenState):
        raise StateError("the spent store gave an answer that makes no sense")
    return TokenState(answer)


def _name(scope: bytes, what: str) -> str:
    return f"underseal:1:{scope.hex()}:{what}"
