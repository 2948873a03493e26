"""Reads whom the app trusts from its options."""

from underseal._options import Options
from underseal_core.errors import ConfigError, FormatError
from underseal_core.tlog.keys import parse_witness_key
from underseal_core.verify.trust import Party, Trust

_GRANTS = (
    "trust_operator",
    "trust_publisher",
    "trust_issuer",
    "allow_simulated",
    "allow_shared_cache",
    "cache",
)


def trust_of(options: Options) -> Trust:
    for name in _GRANTS:
        # The text "false", from a setting, would count as true.
        if not isinstance(options.get(name, False), bool):
            raise ConfigError(f"{name} must be True or False")
    parties: dict[Party, bool] = {
        "operator": options.get("trust_operator", False),
        "publisher": options.get("trust_publisher", False),
    }
    vkeys = options.get("witnesses", ())
    if isinstance(vkeys, str):
        raise ConfigError("witnesses must be a list of keys, not one string")
    try:
        witnesses = tuple(parse_witness_key(vkey.strip()) for vkey in vkeys)
    except FormatError as error:
        raise ConfigError(f"witnesses takes keys of the form NAME+ID+KEY: {error}") from None
    trusted = frozenset(party for party, given in parties.items() if given)
    return Trust(options.get("allow_simulated", False), trusted, witnesses)
