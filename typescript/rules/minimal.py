"""What the minimiser needs: the request table, and the limits of the memory of answers."""

import json

from rules._values import pick
from underseal._session import memory
from underseal_core.minimal.export import request_table
from underseal_core.schema import to_json

FILES = {
    "table": {name.upper(): part for name, part in json.loads(to_json(request_table())).items()},
    "memory": pick(memory, "PATH MAX_BYTES ENTRY_BYTES MAX_IDS _ENDS"),
}
