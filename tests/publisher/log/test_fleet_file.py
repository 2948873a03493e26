import pytest

from underseal_core.errors import ConfigError
from underseal_core.protocol.manifest import Node
from underseal_publisher.log.fleet_file import nodes_in

A, B, C = "a" * 32, "b" * 32, "c" * 128
NODES = [Node("one", A, ("m:1", "m:2"), (C,)), Node("two", B)]


@pytest.mark.parametrize(
    "text",
    [
        f"name,hardware_id,models,backends,rack\none,{A},m:1 m:2,{C},7\ntwo,{B},,,8\n",
        f'\ufeffName;Hardware ID;Models;Backends;\r\none;{A.upper()};"m:2; m:1";{C};\r\n'
        f"two;{B}\r\n;;;\r\n",
        f"Our fleet\n\nbackends\tmodels\thardware-id\tname\n"
        f'{C}\t"m:1,\nm:2"\t {A}\tone\n\n\t\t{B}\ttwo',
        f'name, hardware_id, models, backends\rone, {A}, "m:1, m:2", {C}\rtwo, {B}\r',
    ],
    ids=["plain", "semicolons", "tabs", "typed"],
)
def test_a_file_as_it_may_be_saved(text):
    assert nodes_in(text.encode(), "f.csv") == NODES


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("", "no row has the headings"),
        (f"one,{A}", "no row has the headings"),
        ("name,hardware_id\n", "no node under the header"),
        ("name,hardware_id,model\n", "line 1: rename the column 'model'; is it models"),
        ("name,hardware_id,name\n", "repeated"),
        (f"name,hardware_id\none,{A}\none,{B}", "line 3: node one is named twice"),
        ("name,hardware_id\n\none,1.23457E+31", "line 3: '1.23457e.31': a hardware id"),
        (f"name,hardware_id,models\none,{A},m:1,m:2", "line 2: a cell stands under no heading"),
        (f"name,hardware_id,models\none,{A},é", "a model's name"),
        (f'name,hardware_id,models\none,{A},"m\ntwo,{B},m\n', "not valid CSV"),
        (f"name,hardware_id\none,{'a' * 200_000}", "not valid CSV"),
        ("name,hardware_id\n" + "".join(f"n{n},{A}\n" for n in range(10_001)), "at most 10,000"),
    ],
    ids=lambda value: value[:30],
)
def test_a_file_that_is_wrong_or_ambiguous(text, error):
    with pytest.raises(ConfigError, match=error):
        nodes_in(text.encode(), "f.csv")


def test_other_encodings_are_named():
    with pytest.raises(ConfigError, match="save it as CSV in UTF-8"):
        nodes_in(f"name,hardware_id\none,{A}".encode("utf-16"), "f.csv")
