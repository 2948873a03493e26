import base64
import codecs
import json
import ssl
import subprocess
import sys
import textwrap

import pytest
from typer.testing import CliRunner

from support.data import data_path
from support.evidence import COMPOSE, NOW, factory, flip, real, real_raw, real_snp
from underseal._cli.inspect import reading, saved
from underseal._cli.inspect.command import inspect
from underseal._cli.inspect.expected import Expected
from underseal_net.process.command import new_app
from underseal_sandbox.hardware import Vm, image

JULY, JUNE = "2026-07-01T00:00:00Z", "2026-06-29T02:30:00Z"
SMALL = "secretvm/tdx_small_quote.hex"
INTEL = "tdx/collateral_b0c06f_2026-06-29.json"
GENOA = ("snp/genoa_a_report.bin", "snp/genoa_vcek.der", "snp/ask_ark_genoa.pem")
JWKS = "nvidia/jwks_2026-06-29.json"
ONE_GPU = "nvidia/nras_pass_1gpu_response.json"
GPU_LIST = "nvidia/sdk_evidence_list_4gpu.json"
TDX_WORKLOAD = {
    "compose": "secretvm/tdx_small_compose.yaml",
    "registry": "secretvm/registry_tdx.csv",
}
SEV_WORKLOAD = {
    "compose": "secretvm/sev_small_compose.yaml",
    "registry": "secretvm/registry_sev.json",
}

app = new_app("")
app.command()(inspect)


@pytest.fixture
def run(tmp_path):
    """A file is given as its name among the real evidence, or as its bytes."""

    def path(file):
        if isinstance(file, str):
            return str(data_path(f"attestation/{file}"))
        written = tmp_path / f"file{len(list(tmp_path.iterdir()))}"
        written.write_bytes(file)
        return str(written)

    def run(evidence, *collateral, at=JULY, more=("--json",), **files):
        arguments = [path(evidence), *more, *(["--at", at] if at else [])]
        for name, file in (*(("collateral", each) for each in collateral), *files.items()):
            arguments += [f"--{name}", path(file)]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        if "--json" in more:
            result.json = json.loads(result.stdout)
            result.marks = {check["name"]: check["ok"] for check in result.json.get("checks", ())}
            assert result.json["ok"] == (result.exit_code == 0)
        return result

    return run


def test_a_secretvm_and_its_workload(run):
    result = run(SMALL, INTEL, **TDX_WORKLOAD)
    assert result.exit_code == 0
    assert result.marks == {"hardware": True, "workload": True, "freshness": None}
    assert (result.json["at"], result.json["workload"]) == (JULY, "authentic_match")
    assert result.json["claims"]["image"] == "small, prod, v0.0.25"
    assert result.json["claims"]["report_data"].startswith("0420a01d1553c533")


def test_the_report_for_people(run):
    result = run(SMALL, INTEL, more=())
    words = " ".join(result.stdout.split())
    assert "ok hardware Intel TDX quote under Intel's root" in words
    assert "not checked workload give --compose and --registry" in words
    assert "unverified" not in words
    stale = run(SMALL, INTEL, at=None, more=())
    assert stale.exit_code == 1
    for words in ("FAILED", "give --at", "Claims (unverified)", "NOT VERIFIED"):
        assert words in stale.stdout


@pytest.mark.parametrize(
    ("files", "at", "status", "words"),
    [
        (("tdx/quote_v4_uptodate.bin", INTEL), JULY, 0, "UpToDate"),
        (("tdx/quote_v5_uptodate.bin", "tdx/collateral_90c06f_2026-06-29.json"), JULY, 0, "UpTo"),
        (("tdx/quote_v4_outofdate.bin", INTEL), JULY, 1, "OutOfDate"),
        (("tdx/quote_v5_uptodate.bin", INTEL), JULY, 1, "Fmspc mismatch"),
        (("tdx/quote_v4_gcp_padded.bin",), JULY, 2, "FMSPC 00806f050000"),
        (GENOA, JULY, 0, "held to no floor"),
        (GENOA[:2], JULY, 2, "no vendor signature"),
        (GENOA[::2], JULY, 2, "no vendor signature"),
        ((*GENOA[:2], "snp/ask_ark_milan.pem"), JULY, 1, "the VCEK is not signed"),
        ((*GENOA, "tdx/pcs_2026-06-29/pckcrl.der"), JULY, 1, "revocation list is not signed"),
        (
            ("snp/milan_a_report.bin", "snp/milan_a_vcek.der", "snp/ask_ark_milan.pem"),
            JULY,
            1,
            "debug",
        ),
        (
            ("snp/turin_b_report.bin", "snp/turin_b_vcek.pem", "snp/ask_ark_turin.pem"),
            JULY,
            0,
            "Turin under AMD's root",
        ),
        (
            ("snp/genoa_c_report.bin", "snp/genoa_c_vcek.pem", GENOA[2], "snp/genoa_crl_2025.pem"),
            "2025-07-01T00:00:00Z",
            0,
            "nothing revoked",
        ),
        ((ONE_GPU, JWKS), JUNE, 0, "1 x GH100"),
        ((ONE_GPU, JWKS), "2026-06-29t04:30:00.5+02:00", 0, JUNE),
        ((ONE_GPU, JWKS), JULY, 1, "expired"),
        ((ONE_GPU,), JUNE, 2, "give its JWKS"),
        ((ONE_GPU, JWKS, "nvidia/nras_pass_1gpu_request.json"), JUNE, 0, "genuine NVIDIA GPU"),
        ((ONE_GPU, JWKS, "nvidia/nras_pass_8gpu_request.json"), JUNE, 1, "another nonce"),
        (("nvidia/nras_pass_8gpu_response.json", JWKS), JUNE, 0, "8 x GH100"),
        (("nvidia/nras_fail_nonce_response.json", JWKS), JUNE, 1, "4010"),
        (("nvidia/nras_claims3_response.json", JWKS), JUNE, 1, "has no key"),
        (("secretvm/tdx_gpu_evidence.json",), JULY, 2, "only NVIDIA can judge"),
        (("secretvm/tdx_gpu_quote.hex", INTEL), JULY, 0, "only NVIDIA can judge"),
        (
            ("secretvm/tdx_gpu_quote.hex", INTEL, "secretvm/tdx_gpu_evidence.json"),
            JULY,
            0,
            "quote's",
        ),
        (("secretvm/tdx_gpu_quote.hex", INTEL, ONE_GPU, JWKS), JUNE, 1, "another nonce"),
        (
            ("tdx/quote_v4_uptodate.bin", INTEL, "secretvm/tdx_gpu_evidence.json"),
            JULY,
            1,
            "another",
        ),
        ((SMALL, INTEL, ONE_GPU, JWKS), JUNE, 1, "binds no GPU"),
    ],
)
def test_real_evidence(run, files, at, status, words):
    result = run(*files, at=at)
    assert result.exit_code == status
    assert words in result.stdout


@pytest.mark.parametrize("given", [(), ("snp/vlek.der",), ("snp/vlek.der", GENOA[2])])
def test_a_vleks_report_fails_and_no_vcek_is_asked_for(run, given):
    result = run("snp/vlek_report.bin", *given, at="2025-03-01T00:00:00Z")
    assert (result.exit_code, result.stderr) == (1, "")
    (hardware,) = [check for check in result.json["checks"] if check["name"] == "hardware"]
    assert hardware["ok"] is False
    assert "VLEK" in hardware["detail"]


def test_a_bare_list_of_gpus_is_read_as_their_evidence(run):
    result = run(GPU_LIST)
    assert (result.exit_code, result.marks) == (2, {"gpu-report": True, "gpu": None})
    assert "4 x genuine NVIDIA GPU" in result.stdout
    assert "only NVIDIA can judge" in result.stderr
    assert "another nonce" in run(ONE_GPU, JWKS, GPU_LIST, at=JUNE).stdout

    gpus = json.loads(real(GPU_LIST))
    gpus[3]["evidence"] = base64.b64encode(flip(base64.b64decode(gpus[3]["evidence"]), 99)).decode()
    assert run(json.dumps(gpus).encode()).marks["gpu-report"] is False
    gpus[3]["nonce"] = "00" * 32
    assert "more than one nonce" in run(json.dumps(gpus).encode()).json["error"]


@pytest.mark.parametrize("text", [b"[]", b"[1, 2]", b"[[]]", b'[["a", "b"], {}]', b'[{"a": 1}]'])
def test_no_other_list_is_taken_for_an_nras_response(run, text):
    for result in (run(text), run(SMALL, INTEL, text)):
        assert result.exit_code == 2
        assert "this JSON is not an NRAS response, a GPU document" in result.json["error"]


def test_the_clock_is_blamed_only_if_it_gave_the_time(run):
    assert "by this device's clock, which may be wrong" in run(SMALL, INTEL, at=None).stdout
    detail = run(ONE_GPU, JWKS, at=JULY).json["checks"][0]["detail"]
    assert "expired at 2026-0" in detail
    assert "clock" not in detail


def test_a_match_without_a_signature_is_no_success(run):
    result = run("secretvm/sev_small_report.b64", **SEV_WORKLOAD)
    assert (result.exit_code, result.json["workload"]) == (2, "authentic_match")
    assert (result.marks["hardware"], result.marks["workload"]) == (None, None)
    assert "VCEK" in result.stderr
    forged = run(flip(real_raw(SMALL), 600), INTEL, **TDX_WORKLOAD)
    assert (forged.exit_code, forged.marks["hardware"], forged.marks["workload"]) == (
        1,
        False,
        None,
    )


@pytest.mark.parametrize(
    ("files", "workload", "result"),
    [
        (("secretvm/tdx_gpu_quote.hex", INTEL), TDX_WORKLOAD, "authentic_mismatch"),
        (("tdx/quote_v4_uptodate.bin", INTEL), TDX_WORKLOAD, "not_authentic"),
        (("secretvm/sev_other_report.b64",), SEV_WORKLOAD, "authentic_mismatch"),
        (GENOA, SEV_WORKLOAD, "not_authentic"),
    ],
)
def test_other_workloads(run, files, workload, result):
    found = run(*files, **workload)
    assert (found.exit_code, found.json["workload"]) == (1, result)


def test_a_compose_file_as_a_page_or_after_an_editor(run):
    def with_compose(compose):
        return run(SMALL, INTEL, **TDX_WORKLOAD | {"compose": compose})

    compose = real(TDX_WORKLOAD["compose"])
    assert with_compose(b"<html><pre>%b&#8203;</pre></html>" % compose).exit_code == 0
    for changed, cause in (
        (compose + b"\r\n", "final newline"),
        (codecs.BOM_UTF8 + compose, "mark"),
    ):
        result = with_compose(changed)
        assert (result.exit_code, result.json["workload"]) == (1, "authentic_mismatch")
        assert cause in result.stdout


def wrapped(text):
    return "\r\n".join(textwrap.wrap(text, 64)).encode() + b"\r\n\r\n"


@pytest.mark.parametrize(
    "encode",
    [
        lambda raw: raw,
        lambda raw: b"0x" + raw.hex().upper().encode(),
        lambda raw: codecs.BOM_UTF8 + wrapped(raw.hex()),
        lambda raw: raw.hex(" ").encode(),
        lambda raw: json.dumps(raw.hex()).encode(),
        base64.encodebytes,
        lambda raw: base64.urlsafe_b64encode(raw).rstrip(b"="),
    ],
)
def test_evidence_in_any_encoding(run, encode):
    assert run(encode(real_raw(SMALL)), INTEL).json == run(SMALL, INTEL).json
    assert run(*(encode(real(name)) for name in GENOA[:2]), GENOA[2]).json == run(*GENOA).json


def test_collateral_in_any_form_and_order(run):
    parts, expected = real_snp(), run(*GENOA).json
    bundle = "".join(
        f"a note\n{ssl.DER_cert_to_PEM_cert(c)}" for c in (parts.ark, parts.vcek, parts.ask)
    )
    assert run(GENOA[0], codecs.BOM_UTF8 + bundle.replace("\n", "\r\n").encode()).json == expected
    assert run(GENOA[0], parts.ark, parts.ask, parts.vcek, GENOA[2]).json == expected

    def resaved(name):
        text = json.dumps(json.loads(real(name)), indent=2).replace("\n", "\r\n")
        return codecs.BOM_UTF8 + text.encode()

    assert run(SMALL, resaved(INTEL)).exit_code == 0
    assert run(resaved(ONE_GPU), resaved(JWKS), at=JUNE).exit_code == 0


def test_a_policy(run):
    floor = "[snp_floor.Genoa]\nboot_loader = 10\ntee = 0\nsnp = {}\nmicrocode = 84\n"
    met = run(*GENOA, policy=floor.format(23).encode())
    assert met.exit_code == 0
    assert met.marks.keys() ^ run(*GENOA).marks.keys() == {"patch-level"}
    assert run(*GENOA, policy=floor.format(24).encode()).exit_code == 1
    lenient = b'tdx_statuses = ["OutOfDate"]'
    assert run("tdx/quote_v4_outofdate.bin", INTEL, policy=lenient).exit_code == 0


@pytest.mark.parametrize(
    ("files", "options", "words"),
    [
        (("absent",), {}, "absent: No such file"),
        (("tdx",), {}, "Is a directory"),
        ((b"\n",), {}, "empty"),
        ((b"hello, world",), {}, "not binary evidence, hex"),
        ((b"0400020",), {}, "odd number"),
        ((b"0400020081",), {}, "TDX quote is malformed"),
        ((b"\x03\0\0\0",), {}, "4 of its 1,184 bytes"),
        (("0400".encode("utf-16"),), {}, "UTF-16"),
        ((bytes(5 << 20),), {}, "larger than"),
        ((bytes(100),), {}, "not a TDX quote"),
        ((b'[["JWT"], {}]',), {}, "NRAS is malformed"),
        ((b'{"a": ',), {}, "JSON is malformed"),
        ((INTEL,), {}, "not evidence"),
        ((SMALL, "tdx/pcs_2026-06-29/tcb.json"), {}, "dcap-qvl's form"),
        ((SMALL, b'{"tcb_info": ""}'), {}, "collateral is malformed"),
        ((SMALL, INTEL, JWKS), {}, "of no use"),
        ((SMALL, INTEL, "tdx/collateral_90c06f_2026-06-29.json"), {}, "give only one"),
        ((*GENOA, "snp/turin_vcek.der"), {}, "each hold a VCEK"),
        ((*GENOA, b"-----BEGIN CERTIFICATE-----\nMIIB"), {}, "cut short"),
        ((*GENOA, b"\x30\x82\0\0"), {}, "certificate is malformed"),
        ((SMALL, INTEL), {"compose": b""}, "needs --registry"),
        ((SMALL, INTEL), {"registry": TDX_WORKLOAD["registry"]}, "needs --compose"),
        ((SMALL, INTEL), SEV_WORKLOAD, "registry for TDX"),
        ((ONE_GPU, JWKS), TDX_WORKLOAD, "need a quote"),
        ((SMALL, INTEL), {"policy": b"debug = true"}, "debug"),
        ((SMALL, INTEL), {"at": "2026-07-01T00:00:00"}, "with its offset"),
        ((SMALL, INTEL), {"at": "yesterday"}, "with its offset"),
        ((SMALL, INTEL), TDX_WORKLOAD | {"more": ("--json", "--app-id", "12")}, "40 hex"),
        (GENOA, SEV_WORKLOAD | {"more": ("--json", "--app-id", "a" * 40)}, "measures no app id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_or_missing_input(run, files, options, words):
    result = run(*files, **options)
    assert result.exit_code == 2
    assert words in result.json["error"]
    assert result.stderr == f"error: {result.json['error']}\n"


def test_the_command_trusts_no_simulated_root(run):
    stapled = factory().staple(Vm(factory(), "tdx", "a", COMPOSE).quote(bytes(64)), NOW)
    assert run(stapled.raw, stapled.collateral.encode()).exit_code == 1


@pytest.mark.parametrize(("dev", "status"), [(False, 0), (True, 1)])
def test_a_whole_machine_with_an_app_id_and_a_gpu(tmp_path, dev, status):
    made, nonce, app_id = factory(), b"n" * 32, b"a" * 20
    vm = Vm(made, "tdx", "a", COMPOSE, image=image("tdx", dev=dev), app_id=app_id)
    stapled = made.staple(vm.quote(bytes(32) + nonce), NOW)
    response = made.nras(made.gpu_document(nonce), NOW)
    paths = [tmp_path / name for name in "abcd"]
    contents = (stapled.raw, stapled.collateral.encode(), response, made.jwks(NOW))
    for path, data in zip(paths, contents, strict=True):
        path.write_bytes(data)
    wanted = Expected(COMPOSE, (image("tdx"), image("tdx", dev=True)), app_id)
    found = saved.verify(reading.load(paths[0], paths[1:]), wanted, NOW, made.roots)
    assert found.exit_status == status
    marks = {check.name: check.ok for check in found.checks}
    assert marks == {"hardware": True, "workload": not dev, "freshness": None, "gpu": True}
    assert found.claims.get("app_id") == (None if dev else app_id.hex())


def test_the_command_and_the_dispatcher_import_no_verifier():
    code = (
        "import sys, underseal._cli.inspect.command, underseal_core.attestation.quote;"
        "print(*{'dcap_qvl', 'jwt', 'cryptography.x509'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
