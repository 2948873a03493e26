"""The exported table. The cases for requests and forms run on it too, through `either_table`."""

import json
import re

from support.request_table import read_routes
from support.vectors import vector
from underseal_core.minimal.table.routes import ROUTES
from underseal_core.schema import to_json

EXPORTED = vector("request-table")


def test_the_export_reads_back_as_the_whole_table_in_its_order():
    assert to_json(read_routes(EXPORTED)) == to_json(ROUTES)


def test_shared_parts_are_written_once_and_each_is_used():
    text = json.dumps(EXPORTED)
    assert set(re.findall(r'"#/parts/(\w+)"', text)) == EXPORTED["parts"].keys()
    assert text.count('"workspace_id"') == text.count('"video_url": {"video_url"') == 1
