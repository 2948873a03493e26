import json

import pytest

from support.tlog import release
from underseal_core.errors import FormatError
from underseal_core.protocol import manifest
from underseal_core.protocol.manifest import Entry
from underseal_core.schema import from_json, to_json

KNOWN = Entry(2, (release("one"), release("two")), "0" * 64, None)


def with_release(**changes):
    fields = json.loads(to_json(KNOWN))
    fields["releases"].insert(1, fields["releases"][0] | changes)
    return json.dumps(fields).encode()


def test_a_release_of_an_unknown_kind_is_skipped_whatever_it_holds():
    entry = with_release(workload="future", images=[{"platform": "cca"}], extra=1, models=None)
    assert manifest.read(entry) == KNOWN
    with pytest.raises(FormatError):  # As the publisher and the monitor read it.
        from_json(with_release(workload="future"), Entry, "the manifest")


@pytest.mark.parametrize(
    "changes", [{"extra": 1}, {"workload": "dstack"}, {"workload": 1}, {"images": []}]
)
def test_a_release_of_a_known_kind_is_read_as_strictly_as_ever(changes):
    with pytest.raises(FormatError, match="the manifest is malformed"):
        manifest.read(with_release(**changes))


@pytest.mark.parametrize("entry", [b"[]", b'{"releases":{}}', b'{"version":2,"x":1}', b"\xff"])
def test_so_is_the_rest(entry):
    with pytest.raises(FormatError, match="the manifest is malformed"):
        manifest.read(entry)
