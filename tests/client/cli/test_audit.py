import json
import shutil
import subprocess
import time
from functools import partial
from html.parser import HTMLParser
from unittest.mock import Mock

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from support.service import prompts, refresh_logs, serving
from underseal._cli.audit import auditor, run
from underseal._cli.audit.verdicts import ISOLATION, NO_ACCESS, SEALED, UNTARGETED, VERIFIABLE
from underseal._cli.main import app
from underseal_core.protocol.manifest import Node
from underseal_core.schema import digest
from underseal_publisher.log.publisher import Publisher
from underseal_publisher.log.server import _serve_file
from underseal_sandbox import Sandbox, measured
from underseal_sandbox.plan import Fault

BROKEN = {
    "forged-quote": ISOLATION,
    "debug-enabled": ISOLATION,
    "outdated-tcb": ISOLATION,
    "replayed-evidence": ISOLATION,
    "swapped-key": SEALED,
    "twin-node": UNTARGETED,
    "unpublished-release": VERIFIABLE,
    "revoked-release": VERIFIABLE,
    "unmeasured-boot": NO_ACCESS,
    "foreign-node": UNTARGETED,
    "unwitnessed-log": VERIFIABLE,
    "stale-checkpoint": VERIFIABLE,
    "publisher-quorum": VERIFIABLE,
    "swapped-backend": VERIFIABLE,
    "foreign-backend": ISOLATION,
    "borrowed-gpu": ISOLATION,
    "bad-gpu": ISOLATION,
}


def invoke(sandbox, *more):
    arguments = ["audit", "--service", sandbox.service, *more]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def audit(sandbox, *more):
    done = invoke(sandbox, "--json", *more)
    report = json.loads(done.stdout)
    assert done.exit_code == (0 if report["ok"] else 1)
    return report


def verdicts(report, key="findings", name="subject"):
    return {each[name]: each["verdict"] for each in report[key]}


def properties(report):
    return verdicts(report, "properties", "name")


def change_release(sandbox, composes=(), **changes):
    sandbox.publisher.update(
        lambda m: replace(m, releases=(replace(m.releases[0], **changes),)), composes
    )
    refresh_logs(sandbox)


def test_a_healthy_service_passes_and_gets_no_prompt(shared):
    report = audit(shared)
    assert report["ok"]
    assert [each["ok"] for each in report["properties"]] == [True] * 6
    found = verdicts(report)
    assert found["whole log"] == found["release sandbox: file"] == found["key check"] == "passed"
    assert found["release sandbox: boot images"] == "assumed"
    assert found["release sandbox: gateway image"] == "assumed"
    assert prompts(shared) == []
    assert "The audit passed" in invoke(shared).stdout


@pytest.mark.parametrize("fault", Fault)
def test_each_fault_fails_its_property(fault):
    with Sandbox(fault=fault, relay_rate=0) as sandbox:
        report = audit(sandbox)
        assert (report["verdict"], properties(report)[BROKEN[fault]]) == ("failed", "failed")
        flag = {"unmeasured-boot": "--trust-operator", "publisher-quorum": "--trust-publisher"}
        if fault in flag:
            assert properties(audit(sandbox, flag[fault]))[BROKEN[fault]] == "assumed"


def test_a_registry_checks_entries_that_an_earlier_audit_took_on_trust(shared, tmp_path):
    registry = shared.plan.path("registry")
    report = audit(shared, "--registry", registry)
    assert verdicts(report)["release sandbox: boot images"] == "passed"
    (other := tmp_path / "other.csv").write_text(registry.read_text().replace("simulated,", "x,"))
    report = audit(shared, "--registry", other)
    assert properties(report)[NO_ACCESS] == "failed"
    assert "is not in the registry" in report["findings"][0]["detail"]


def test_a_bad_release_fails_even_after_it_is_withdrawn(sandbox, tmp_path):
    (good,) = sandbox.publisher.manifest().releases
    text = sandbox.plan.published + b"<script>: 1\n"
    bad = replace(good, name="bad", compose_sha256=digest(text))
    sandbox.publisher.update(lambda m: replace(m, releases=(good, bad)), [text])
    sandbox.publisher.update(lambda m: replace(m, releases=(good,)))
    report = audit(sandbox, "--html", tmp_path / "audit.html")
    assert all(check["ok"] for node in report["nodes"] for check in node["checks"])
    assert properties(report)[NO_ACCESS] == "failed"
    bad_entry = int(report["findings"][0]["subject"].removeprefix("log entry "))
    assert audit(sandbox, "--since", bad_entry + 1)["ok"]

    tags, words, parser = set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.handle_data = words.append
    parser.feed((tmp_path / "audit.html").read_text())
    assert not tags & {"script", "link", "img", "src", "href"}
    assert "<script>" in "".join(words)


def test_a_log_that_shows_the_auditor_another_history_than_the_nodes(tmp_path):
    with Sandbox(relay_rate=0) as sandbox:
        other = Publisher(shutil.copytree(sandbox.publisher.directory, tmp_path / "copy")).claim()
        change_release(sandbox, name="for-nodes")
        sandbox.stop("log")
        other.update(lambda m: replace(m, releases=(replace(m.releases[0], name="for-you"),)))
        with serving(sandbox, partial(_serve_file, other.log_directory)) as log:
            report = audit(sandbox, "--log", log.url)
    assert report["verdict"] == "failed"
    assert "the log has forked" in report["findings"][0]["detail"]


def test_a_later_entry_does_not_hide_the_release_that_nodes_show(tmp_path):
    with Sandbox(relay_rate=0) as sandbox:
        other = Publisher(shutil.copytree(sandbox.publisher.directory, tmp_path / "copy")).claim()
        other.update(lambda m: replace(m, releases=(replace(m.releases[0], name="for-you"),)))
        with serving(sandbox, partial(_serve_file, other.log_directory)) as log:
            found = verdicts(audit(sandbox, "--log", log.url))
    assert {"release sandbox: gateway image", "release for-you: gateway image"} <= found.keys()


def test_an_outage_is_no_pass_and_no_accusation(sandbox):
    sandbox.stop("log")
    report = audit(sandbox)
    assert (report["ok"], report["verdict"]) == (False, "unknown")
    assert (properties(report)[ISOLATION], properties(report)[NO_ACCESS]) == ("assumed", "unknown")
    sandbox.start("log")
    sandbox.stop("node-1")
    assert set(properties(audit(sandbox)).values()) == {"unknown"}


def test_a_log_that_could_be_holding_entries_back_is_no_pass(shared, monkeypatch):
    monkeypatch.setattr("underseal_net.monitor.monitor.RECENT", -60)
    report = audit(shared)
    assert verdicts(report)["newest entries"] == properties(report)[VERIFIABLE] == "unknown"
    assert not report["ok"]


def test_an_expiry_is_told_two_weeks_ahead(sandbox):
    assert audit(sandbox)["warnings"] == []
    change_release(sandbox, expires=int(time.time()) + 13 * 86400)
    (warning,) = audit(sandbox)["warnings"]
    assert "release sandbox expires" in warning


def test_rebuilding_compares_the_commits_image_with_the_pinned_one(sandbox, tmp_path):
    def commit(image, *then):
        (tmp_path / "images/build.py").write_text(f"print({image!r})")
        for command in (
            "init",
            "add images",
            "commit -m build",
            "tag -f last",
            *then,
            "rev-parse last",
        ):
            who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
            out = subprocess.check_output(["git", *who, *command.split()], cwd=tmp_path, text=True)
        return out.strip()

    (tmp_path / "images").mkdir()
    (tmp_path / "images/__init__.py").touch()
    true, false = commit(measured.container("gateway")), commit(measured.container("other"))
    aside = commit(measured.container("gateway"), "checkout --detach HEAD~")  # Only fetched.
    cases = {true: "passed", false: "failed", aside: "unknown", "1" * 40: "unknown"}
    for claimed, verdict in cases.items():
        change_release(sandbox, source_commit=claimed)
        found = verdicts(audit(sandbox, "--rebuild", tmp_path))
        assert found["release sandbox: gateway image"] == verdict

    # A release that was withdrawn before the audit looked could still have read prompts.
    change_release(sandbox, source_commit=true)
    report = audit(sandbox, "--rebuild", tmp_path)
    assert report["verdict"] == "failed"
    assert f"commit {false} builds" in report["findings"][0]["detail"]
    last = sandbox.publisher.size() - 1
    assert audit(sandbox, "--rebuild", tmp_path, "--since", last)["ok"]


def another_release(sandbox, container):
    """Returns the release with one image changed, under the same name, and its file."""
    (release,) = sandbox.publisher.manifest().releases
    old, new = release.containers[container], measured.container("other")
    text = sandbox.plan.published.replace(old.encode(), new.encode())
    containers = tuple(new if each == old else each for each in release.containers)
    return replace(release, compose_sha256=digest(text), containers=containers), text


@pytest.mark.parametrize("container", [0, 1], ids=["gateway", "model server"])
def test_the_images_of_a_withdrawn_release_are_named(sandbox, container):
    (good,) = sandbox.publisher.manifest().releases
    other, text = another_release(sandbox, container)
    sandbox.publisher.update(lambda m: replace(m, releases=(good, other)), [text])
    sandbox.publisher.update(lambda m: replace(m, releases=(good,)))
    refresh_logs(sandbox)
    (found,) = (each for each in audit(sandbox)["findings"] if "earlier" in each["subject"])
    assert found["verdict"] == "assumed"
    assert found["detail"].endswith(f"not rebuilt: {measured.container('other')}")


def test_following_tells_of_another_release_under_an_old_name(sandbox, monkeypatch):
    (good,), (other, text) = sandbox.publisher.manifest().releases, another_release(sandbox, 0)

    def publish(*releases):
        sandbox.publisher.update(lambda m: replace(m, releases=releases), [text])
        refresh_logs(sandbox)

    # Each time there are two releases of one name, so the findings' subjects stay the same.
    renamed = replace(other, source_commit="2" * 40)
    publish(good, other)
    events = [lambda: publish(good, renamed), publish]
    monkeypatch.setattr(run, "_pause", lambda: events.pop(0)())
    first, second, _ = invoke(sandbox, "--json", "--follow").stdout.splitlines()
    assert renamed.source_commit not in first
    assert renamed.source_commit in second


def test_following_tells_once_of_a_roster_that_lost_a_machine(monkeypatch):
    def publish(**changes):
        sandbox.publisher.update(lambda m: replace(m, **changes))
        refresh_logs(sandbox)

    with Sandbox(nodes=2, relay_rate=0) as sandbox:
        kept = sandbox.publisher.manifest().nodes[:1]
        events = [lambda: publish(nodes=kept), lambda: None, lambda: publish(releases=())]
        monkeypatch.setattr(run, "_pause", lambda: events.pop(0)())
        reports = map(json.loads, invoke(sandbox, "--json", "--follow").stdout.splitlines())
    assert [len(each["nodes"]) for each in reports if each["ok"]] == [2, 1]


def test_an_outage_may_last_only_until_the_last_checkpoint_is_stale(sandbox, monkeypatch):
    following, overdue = auditor.Auditor(sandbox.service, {}, None, None, 0, None), []
    stale = time.time() + following.service.log.max_age + 1

    def audit_at(now):
        monkeypatch.setattr(auditor, "time", Mock(time=lambda: now))
        following.audit()
        overdue.append(following.log_is_overdue)

    with following.client:
        audit_at(time.time())
        sandbox.stop("log")
        audit_at(stale - 600)
        audit_at(stale + 60)
    assert overdue == [False, False, True]


def test_nodes_that_show_an_earlier_roster_do_not_hide_the_others(tmp_path):
    with Sandbox(relay_rate=0) as sandbox:
        other = Publisher(shutil.copytree(sandbox.publisher.directory, tmp_path / "copy")).claim()
        other.update(lambda m: replace(m, nodes=(*m.nodes, Node("late", "ab" * 16))))
        with serving(sandbox, partial(_serve_file, other.log_directory)) as log:
            assert verdicts(audit(sandbox, "--log", log.url))["nodes not challenged"] == "unknown"


def test_following_outlasts_an_outage_and_ends_at_a_failure(sandbox, monkeypatch):
    def revoke():
        sandbox.start("log")
        sandbox.publisher.update(lambda m: replace(m, releases=()))
        refresh_logs(sandbox)

    events = [lambda: None, lambda: sandbox.stop("log"), revoke]
    monkeypatch.setattr(run, "_pause", lambda: events.pop(0)())
    done = invoke(sandbox, "--json", "--follow")
    seen = [json.loads(line)["verdict"] for line in done.stdout.splitlines()]
    assert (done.exit_code, seen) == (1, ["assumed", "unknown", "failed"])
