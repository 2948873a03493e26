"""What the status page says of cases that its tests in a browser do not reach."""

import pytest

from underseal._cli.proxy.findings import findings
from underseal._report import CheckResult, NodeReport, Report
from underseal._session.roster import too_few
from underseal._state.token_source import Supply
from underseal._state.wallet import MustRest
from underseal_core.errors import TokenError

PASSED = NodeReport("a", (CheckResult("key", True, "bound"),))
VERIFIED = "good", "The service is verified"


def failing(check, detail):
    return NodeReport("b", (CheckResult(check, False, detail),))


def found(*nodes, failure=None, supply=None, has_model=True):
    report = Report(all(node.ok for node in nodes), False, nodes)
    return [(one.tone, one.title) for one in findings(report, failure, supply, has_model=has_model)]


def test_the_worst_failed_check_leads_though_others_pass():
    nodes = PASSED, failing("log", "old"), failing("consistency", "forked")
    (tone, title), _ = found(*nodes)
    assert (tone, title) == ("danger", "The service's public record contradicts itself")


def test_too_few_nodes_in_an_outage_is_no_attack():
    failure = too_few(2, 1)
    nodes = failing("node", failure.detail), NodeReport("c", (), unreachable="down")
    assert found(*nodes, failure=failure)[0] == ("stopped", "Too few machines can answer")
    assert found(failing("node", "not listed"), failure=failure)[0][0] == "danger"


def test_a_node_that_needs_trust_does_not_stop_the_others():
    needy = failing("release", "it could; pass trust_operator=True (--trust-operator)")
    assert found(PASSED, needy) == [("caution", "This service needs you to trust its operator")]


@pytest.mark.parametrize(
    ("supply", "first"),
    [
        (Supply(5), VERIFIED),
        (Supply(None), VERIFIED),
        (Supply(5, TokenError("down")), ("caution", "No tokens could be fetched")),
        (Supply(0, TokenError("down")), ("stopped", "No tokens could be fetched")),
        (Supply(0, MustRest("soon")), ("stopped", "New tokens must wait a few minutes")),
    ],
)
def test_only_an_empty_wallet_stops_prompts(supply, first):
    assert found(PASSED, supply=supply)[0] == first


def test_a_release_that_ends_soon_is_named_once():
    ending = NodeReport("a", PASSED.checks, warnings=("release r expires in 3 days",))
    assert found(ending, ending) == [("caution", "A release ends soon"), VERIFIED]


def test_models_with_a_shared_cache_alone_stop_prompts():
    assert found(PASSED, has_model=False)[0] == ("stopped", "No model may be used")
