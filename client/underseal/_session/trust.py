"""Reads whom the app trusts from its options."""

from underseal._options import Options
from underseal_core.errors import ConfigError, FormatError
from underseal_core.tlog.keys import parse_witness_key
from underseal_core.verify.trust import Party, Trust


def trust_of(options: Options) -> Trust:
    parties: dict[Party, object] = {
        "operator": options.get("trust_operator", False),
        "publisher": options.get("trust_publisher", False),
    }
    for party, given in parties.items():
        if not isinstance(given, bool):  # The text "false", from a setting, would count as true.
            raise ConfigError(f"trust_{party} must be True or False")
    vkeys = options.get("witnesses", ())
    if isinstance(vkeys, str):
        raise ConfigError("witnesses must be a list of keys, not one string")
    try:
        witnesses = tuple(parse_witness_key(vkey.strip()) for vkey in vkeys)
    except FormatError as error:
        raise ConfigError(f"witnesses takes keys of the form NAME+ID+KEY: {error}") from None
    trusted = frozenset(party for party, given in parties.items() if given)
    return Trust(options.get("allow_simulated", False), trusted, witnesses)
