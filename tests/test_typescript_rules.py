"""The TypeScript client takes its rules from Python's, as generated files."""

from pathlib import Path

import pytest

TYPESCRIPT = Path(__file__).parent.parent / "typescript"


@pytest.fixture
def no_random_challenges():
    """Replaces the fixture that changes an exported rule."""


def test_the_export_is_current(monkeypatch):
    monkeypatch.syspath_prepend(TYPESCRIPT)
    import rules

    assert rules.stale() == [], "run `make typescript-rules`"


def test_a_changed_rule_makes_it_stale(monkeypatch):
    monkeypatch.syspath_prepend(TYPESCRIPT)
    import rules.verify

    monkeypatch.setitem(rules.verify.FILES["nvidia"], "CLOCK_SKEW", 61)
    assert rules.stale() == ["nvidia.ts"]
