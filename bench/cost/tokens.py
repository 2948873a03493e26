"""A token's life: issued, taken from the wallet, and redeemed."""

import statistics
from collections.abc import Iterator
from functools import partial

import httpx
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from cost.measure import Row, cpu, own_cpu
from cost.rig import Rig, gateway_of
from cost.servers import CONNECTIONS, SMALL, sealed
from underseal._io.settings import ConnectionSettings
from underseal._state.issuer import Issuer
from underseal._state.token_source import BATCH, TokenSource
from underseal_core.tokens.type2 import KEY_BITS
from underseal_publisher.log.publisher import Publisher


def tokens(rig: Rig) -> Iterator[Row]:
    with rig.new_service(tokens=True) as service:
        plan, issuer = service.plan, service.running["issuer"].pid
        keys = Publisher(plan.path("publisher")).manifest().tokens
        assert keys is not None
        settings = ConnectionSettings(httpx.create_ssl_context(), None)
        account = Issuer(plan.url("issuer"), plan.api_key, lambda: settings)
        count = BATCH * rig.scaled(4)

        def life() -> tuple[float, ...]:
            source, before, taken = TokenSource(account, rig.folder()), cpu(issuer), []
            fetching = own_cpu(lambda: source.fill(keys, count)) / count
            issuing = (cpu(issuer) - before) / count
            taking = own_cpu(lambda: taken.append(source.take(keys)), count)
            paid = sealed(gateway_of(service), SMALL, count, CONNECTIONS, tokens=taken)()
            free = sealed(gateway_of(rig.service), SMALL, count, CONNECTIONS)()
            return issuing, fetching, taking, paid, free, own_cpu(sign, 32)

        key = rsa.generate_private_key(65537, KEY_BITS)
        sign = partial(key.sign, b"", padding.PKCS1v15(), hashes.SHA384())
        (rounds,) = rig.rounds(life, count=3)
    issuing, fetching, taking, paid, free, signing = map(
        statistics.median, zip(*rounds, strict=True)
    )
    yardstick = "an OpenSSL RSA signature"
    yield Row("issuer, a token", issuing, yardstick, signing)
    yield Row("client, fetching a token", fetching, yardstick, signing)
    yield Row("client, taking a token from its wallet", taking, yardstick, signing)
    yield Row("gateway, 1 KiB each way with a token (SQLite)", paid, "without", free)
