"""Says in plain words how the service stands: what was found, worst first, and what to do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from underseal._report import CACHE_IN_USE, CheckResult, Report
from underseal._session.relay import RelayDown
from underseal._state.issuer import BadApiKey, NoApiKey
from underseal._state.token_source import Supply
from underseal._state.wallet import MustRest
from underseal_core.errors import Check, Error, QuotaExhausted, StateError, VerificationError

# `danger` may be an attack. `stopped` is an outage, or waits for the user.
Tone = Literal["danger", "stopped", "caution", "good"]

# What a failed check means, worst first.
_DANGERS: dict[Check, str] = {
    "consistency": "The service's public record contradicts itself",
    "key": "A machine offered keys that cannot be trusted",
    "freshness": "A machine showed an old proof",
    "hardware": "A machine could not prove that its hardware is safe",
    "release": "A machine does not run the published software",
    "node": "A machine that is not the service's own answered",
    "backend": "A model's server could not prove that it is protected",
    "gpu": "A graphics card could not prove that it is protected",
    "model": "A machine offers no published model",
    "log": "The service's public record is out of date or not witnessed",
}
_CHOICES = {
    "--trust-operator": "This service needs you to trust its operator",
    "--trust-publisher": "This service needs you to trust its publisher",
    "--allow-simulated": "This service runs on simulated hardware",
}
_NEW_KEY = "Put your account's key in UNDERSEAL_API_KEY, and start the proxy again."
_NO_TOKENS: tuple[tuple[type[Error], str, str], ...] = (
    (NoApiKey, "The proxy has no account key", _NEW_KEY),
    (BadApiKey, "Your account key was refused", _NEW_KEY),
    (QuotaExhausted, "Your quota is used up", "Wait until it renews, or ask the service for more."),
    (MustRest, "New tokens must wait a few minutes", "Check again then."),
    (StateError, "The wallet cannot be used", "Repair that file, and check again."),
    (Error, "No tokens could be fetched", "Check again later. If it lasts, tell the service."),
)
_LATER = "Check again in a few minutes. If it lasts, tell the service."


@dataclass(frozen=True)
class Finding:
    tone: Tone
    title: str
    text: str
    step: str = ""  # What to do next.
    reassures: bool = False  # A prompt that fails later puts it in doubt.


def findings(
    report: Report, failure: Error | None, supply: Supply | None, *, has_model: bool
) -> list[Finding]:
    """`failure` is what a prompt would now raise, and `supply` is None if it needs no token."""
    found = [*_failed_checks(report, failure)]
    if report.simulated:
        text = "The hardware is simulated, so there is no hardware protection."
        found.append(Finding("caution", "A test service: send nothing private", text))
    found += _outages(report, failure)
    for warning in dict.fromkeys(each for node in report.nodes for each in node.warnings):
        step = "Tell the service. Unless it renews the release, prompts will then be refused."
        found.append(Finding("caution", "A release ends soon", _sentence(warning), step))
    if supply and supply.problem:
        found.append(_lack_of_tokens(supply.problem, supply.left))
    if not failure and not has_model:
        text = "Its servers share a prompt cache, so timing can tell one user what another asked."
        step = "If you accept that, start the proxy with --allow-shared-cache."
        found.append(Finding("stopped", "No model may be used", text, step))
    if not failure and not report.simulated and all(each.tone != "danger" for each in found):
        found += _verified(report)
    if report.cache:
        step = "For turns that no machine can follow, start the proxy without --cache."
        found.append(Finding("caution", "A cache is in use", CACHE_IN_USE, step))
    return sorted(found, key=lambda each: ("danger", "stopped", "caution", "good").index(each.tone))


def tone_of(check: CheckResult, failure: Error | None) -> Tone:
    """Tells a failed check that may be an attack from one that waits for a choice or more nodes."""
    if check.ok:
        return "good"
    return "stopped" if _choice(check) or _too_few(check, failure) else "danger"


def _choice(check: CheckResult) -> str | None:
    return next((flag for flag in _CHOICES if check.detail.endswith(f"=True ({flag})")), None)


def _too_few(check: CheckResult, failure: Error | None) -> bool:
    return isinstance(failure, VerificationError) and failure.detail == check.detail


def _failed_checks(report: Report, failure: Error | None) -> Iterator[Finding]:
    failed = [(node.name, check) for node in report.nodes for check in node.checks if not check.ok]
    dangers = [(name, check) for name, check in failed if tone_of(check, failure) == "danger"]
    for kind, title in _DANGERS.items():
        if same := [(name, check.detail) for name, check in dangers if check.name == kind]:
            text = f"{_some([name for name, _ in same])} failed the {kind} check: {same[0][1]}."
            step = "No prompt goes to a machine that fails. Tell the service, and quote this."
            if kind in ("freshness", "log"):
                step = f"See that this computer's clock is right. {step}"
            yield Finding("danger", title, f"This may be an attack. {text}", step)
    for flag, detail in {_choice(check): check.detail for _, check in failed}.items():
        if flag:
            step = f"If you accept that, start the proxy with {flag}."
            text = _sentence(detail.rpartition("; ")[0])
            yield Finding("stopped" if failure else "caution", _CHOICES[flag], text, step)


def _outages(report: Report, failure: Error | None) -> Iterator[Finding]:
    away = [node for node in report.nodes if node.unreachable]
    if isinstance(failure, RelayDown):
        text = f"This looks like an outage. No machine could be checked. {_sentence(failure)}"
        step = f"See that this computer is online. {_LATER}"
        yield Finding("stopped", "The relay cannot be reached", text, step)
        return
    if any(_too_few(check, failure) for node in report.nodes for check in node.checks):
        text = "With so few, the relay could steer every prompt to a machine of its choice."
        yield Finding("stopped", "Too few machines can answer", text, _LATER)
    if away:
        text = f"{_some([node.name for node in away])} gave no answer: {away[0].unreachable}."
        if not failure:
            title = f"{len(away)} of {len(report.nodes)} machines cannot be reached"
            step = "Nothing to do: prompts go to the others."
            yield Finding("caution", title, text, step, reassures=True)
        elif len(away) == len(report.nodes):
            yield Finding(
                "stopped", "The service is down", f"This looks like an outage. {text}", _LATER
            )
        else:
            yield Finding("stopped", "Some machines cannot be reached", text, _LATER)


def _lack_of_tokens(problem: Error, left: int | None) -> Finding:
    title, step = next(words for kind, *words in _NO_TOKENS if isinstance(problem, kind))
    text = "Each prompt to this service costs a token, and there is none."
    if left:
        text = "The tokens in the wallet still work, but no more are coming."
    if not isinstance(problem, NoApiKey | QuotaExhausted):  # Their titles say it all.
        text += f" {_sentence(problem)}"
    return Finding("caution" if left else "stopped", title, text, step)


def _verified(report: Report) -> Iterator[Finding]:
    if report.trusted:
        parties = " and its ".join(dict.fromkeys(each.party for each in report.trusted))
        could = ". Also, ".join(each.could for each in report.trusted)
        title = f"Verified, if you trust its {parties}"
        yield Finding("caution", title, f"You accepted that {could}.", reassures=True)
    elif report.ok:
        text = "Only published software can read a prompt, and it is not told who asked."
        yield Finding("good", "The service is verified", text, reassures=True)


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return f"Machine{'s' * (len(names) > 1)} {', '.join(names[:3])}{more}"


def _sentence(cause: object) -> str:
    text = str(cause).removesuffix(".")
    return f"{text[:1].upper()}{text[1:]}."
