"""Asks a SOCKS5 proxy, such as Tor's, for a connection. The proxy looks up the host's name."""

from typing import Any

import httpcore

from underseal._io.sockets import Socket


async def connect(socket: Socket, host: str, port: int, auth: tuple[bytes, bytes] | None) -> None:
    from socksio import SOCKSError, socks5  # It is optional.

    async def ask(request: Any) -> Any:
        state.send(request)
        await socket.write(state.data_to_send())
        try:
            return state.receive_data(await socket.read())
        except SOCKSError:
            raise httpcore.ProxyError("the SOCKS proxy failed") from None

    state, methods = socks5.SOCKS5Connection(), socks5.SOCKS5AuthMethod
    method = methods.USERNAME_PASSWORD if auth else methods.NO_AUTH_REQUIRED
    if (await ask(socks5.SOCKS5AuthMethodsRequest([method]))).method != method:
        raise httpcore.ProxyError("the SOCKS proxy asks for another kind of login")
    if auth and not (await ask(socks5.SOCKS5UsernamePasswordRequest(*auth))).success:
        raise httpcore.ProxyError("the SOCKS proxy refused the name or the password")
    command = socks5.SOCKS5CommandRequest.from_address(socks5.SOCKS5Command.CONNECT, (host, port))
    if (code := (await ask(command)).reply_code) != socks5.SOCKS5ReplyCode.SUCCEEDED:
        raise httpcore.ProxyError(f"the SOCKS proxy could not connect: {code.name}")
