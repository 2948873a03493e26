"""Each alert under promtool: silent while all is well, and firing within an hour of its fault."""

import subprocess

import yaml

from support.operations import MONITORING, PROGRAMS, alerts

DAY = 86400
G, R = "underseal_gateway_", "underseal_relay_"

# Two hours of a healthy service, by the minute, in promtool's notation. Its clock starts at 0.
WELL = {
    'up{job="underseal-relay"}': "1x120",
    G + 'trouble{reason="model_down"}': "0x20 1 0x98",  # A model server that restarts.
    G + 'trouble{reason="draining"}': "0x20 1x10 0x88",
    G + 'expiry_timestamp_seconds{what="release"}': f"{15 * DAY}x120",
    G + 'expiry_timestamp_seconds{what="certificate"}': f"{15 * DAY}x120",
    G + 'expiry_timestamp_seconds{what="collateral"}': f"{7 * DAY}x120",
    G + 'expiry_timestamp_seconds{what="gpu_token"}': "1800+60x120",
    G + "cosigned_timestamp_seconds": "0+60x120",
    G + "quote_seconds": "2x120",
    G + "start_timestamp_seconds": "1x30 2x89",
    G + "prompts_queued_total": "0+10x120",
    G + 'requests_total{outcome="answered"}': "0+100x120",
    G + 'requests_total{outcome="busy"}': "0x120",
    G + 'requests_total{outcome="backend_failed"}': "0x30 130x89",
    R + 'node_requests_total{node="a",outcome="relayed"}': "0+100x120",
    R + 'node_requests_total{node="a",outcome="gateway_unreachable"}': "0x20 200x99",
    R + 'requests_total{outcome="relayed"}': "0+100x120",
    R + 'requests_total{outcome="rate_limited"}': "0+1x120",
    R + "nodes": "3x120",
    R + "reload_failed": "0x120",
    R + "worker_restarts_total": "1x120",
    R + 'certificate_expiry_timestamp_seconds{file="tls.certificate"}': f"{15 * DAY}x120",
    'underseal_log_state{state="no_quorum"}': "0x20 1 0x98",
    'underseal_log_state{state="standing_by"}': "1x120",
    "underseal_log_checkpoint_expiry_timestamp_seconds": "600+60x120",  # A short max_age.
    "underseal_log_witnesses_failing": "0x20 1x5 0x93",
    "underseal_log_release_expiry_timestamp_seconds": f"{15 * DAY}x120",
    'underseal_witness_requests_total{outcome="inconsistent"}': "0x120",
    'underseal_witness_requests_total{outcome="failed"}': "0x120",
    "underseal_issuer_ready": "1x120",
    'underseal_issuer_requests_total{outcome="issued"}': "0+100x120",
    'underseal_issuer_requests_total{outcome="overloaded"}': "0+1x120",
    "underseal_issuer_certificate_expiry_timestamp_seconds": f"{15 * DAY}x120",
}
SOON, RISING = f"{14 * DAY}x120", "0+50x120"
# The alert, the end of the name of the one series that differs, and its values.
FAULTS = [
    ("UndersealDown", '"underseal-relay"}', "0x120"),
    ("GatewayCannotServe", '"model_down"}', "1x120"),
    ("GatewayExpiring", '"release"}', SOON),
    ("GatewayExpiring", '{what="certificate"}', SOON),
    ("GatewayEvidenceNotRenewed", '"collateral"}', f"{2 * DAY}x120"),
    ("GatewayEvidenceNotRenewed", '"gpu_token"}', "3900x120"),
    ("GatewayCheckpointOld", "cosigned_timestamp_seconds", "2000x120"),
    ("GatewaySlowQuotes", "quote_seconds", "4x120"),
    ("GatewayRestarting", "start_timestamp_seconds", "0+1x120"),
    ("GatewayFull", "queued_total", RISING),
    ("GatewayFull", '"busy"}', RISING),
    ("GatewayFailingPrompts", '"backend_failed"}', RISING),
    ("RelayNodeFailing", '"gateway_unreachable"}', RISING),
    ("RelayTurningClientsAway", '"rate_limited"}', RISING),
    ("RelayHasNoNodes", "relay_nodes", "0x120"),
    ("RelayReloadFailed", "reload_failed", "1x120"),
    ("RelayWorkerDied", "restarts_total", "0x55 1x64"),
    ("RelayCertificateExpiring", '"tls.certificate"}', SOON),
    ("LogNotCosigned", '"no_quorum"}', "1x120"),
    ("LogCheckpointExpiring", "checkpoint_expiry_timestamp_seconds", "5000x120"),
    ("LogCheckpointExpiring", "checkpoint_expiry_timestamp_seconds", "0x120"),
    ("LogWitnessFailing", "witnesses_failing", "1x120"),
    ("ReleaseExpiring", "log_release_expiry_timestamp_seconds", SOON),
    ("WitnessSawInconsistency", '"inconsistent"}', "0x30 1x89"),
    ("WitnessFailing", '{outcome="failed"}', RISING),
    ("IssuerNotReady", "issuer_ready", "0x120"),
    ("IssuerTurningClientsAway", '"overloaded"}', RISING),
    ("IssuerCertificateExpiring", "issuer_certificate_expiry_timestamp_seconds", SOON),
]


def case(series, query, names):
    expected = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in names]
    return {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": "1h", "exp_samples": expected}],
    }


def test_each_fault_fires_its_alert_alone_and_a_healthy_service_none(tmp_path):
    assert {name for name, *_ in FAULTS} == {rule["alert"] for rule in alerts()}
    ever = 'group by (alertname) (last_over_time(ALERTS{alertstate="firing"}[1h]))'
    cases = [case(WELL, ever, [])]
    for name, end, values in FAULTS:
        (series,) = (each for each in WELL if each.endswith(end))
        cases.append(case(WELL | {series: values}, ever, [name]))
    document = {"rule_files": [str(MONITORING / "alerts.yml")], "tests": cases}
    (tmp_path / "cases.yml").write_text(yaml.safe_dump(document))
    command = [PROGRAMS / "promtool", "test", "rules", tmp_path / "cases.yml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
