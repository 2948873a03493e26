"""The choice of a node, which bounds how far a relay can steer a client by failing the others.

docs/protocol.md gives the rules. The caller supplies the time, the randomness and the storage.
"""

from underseal_core.choice.credit import Account, Credit
from underseal_core.choice.fleet import Fleet, machines
from underseal_core.choice.rules import Choice, Ending, Need, Stop, Turn

__all__ = ["Account", "Choice", "Credit", "Ending", "Fleet", "Need", "Stop", "Turn", "machines"]
