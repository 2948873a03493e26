"""docs/protocol.md and its vectors say what the code does."""

import ast
import contextlib
import json
import re
import time
from typing import get_args

import msgspec
import pytest
from msgspec import inspect

from support import sealing
from support.conformance import verdict
from support.data import ROOT
from support.vectors import edited, vector
from underseal._session import relay, verification
from underseal_core import bhttp, cover, minimal, schema, workload
from underseal_core.attestation import gpu_report, nvidia, pki, snp, snp_report, tdx, types
from underseal_core.choice import credit, fleet
from underseal_core.cover import padding
from underseal_core.errors import Check, FormatError, VerificationError
from underseal_core.minimal.table.routes import Route
from underseal_core.minimal.table.rules import Rule
from underseal_core.ohttp import exchange, framing, hpke, keyconfig, media
from underseal_core.protocol import cache, challenge, constants, parcel
from underseal_core.protocol.evidence import (
    MAX_STAPLED_ROSTER,
    Evidence,
    NonceProof,
    Statement,
    statement_binding,
)
from underseal_core.protocol.manifest import MAX_ROSTER, Entry, HardwareId, Model, Roster
from underseal_core.protocol.service import Service
from underseal_core.tlog import merkle, note
from underseal_core.tokens import batch, issuance
from underseal_core.verify import node as verifier
from underseal_core.verify import twins, witnesses
from underseal_core.workload.secretvm import measure
from underseal_sandbox.hardware import Factory, Vm

DOCS = ROOT / "docs"
PAGE = (DOCS / "protocol.md").read_text()
unhex = bytes.fromhex


def rows(after):
    """The cells of the first table that follows some text, without its head."""
    table = re.search(r"(?m)(^\|.*\n)+", PAGE[PAGE.index(after) :])[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def block(kind):
    """The lines of all fenced blocks of one kind, without their comments."""
    text = "".join(re.findall(rf"(?s)```{kind}\n(.*?)```", PAGE))
    return [line.partition("#")[0].rstrip() for line in text.splitlines()]


# The records.

_ALIASES = {
    "Time": schema.Time,
    "Sha256": schema.Sha256,
    "Sha384": schema.Sha384,
    "Label": schema.Label,
    "NodeName": schema.NodeName,
    "HardwareId": HardwareId,
    "Quote": types.Quote,
    "Image": workload.Image,
    "BackendImage": workload.BackendImage,
}
NAMED = {name: inspect.type_info(alias) for name, alias in _ALIASES.items()}


def bounds(low, high):
    return "" if low is high is None else f"({low or 0}..{'' if high is None else high})"


def spelled_out(kind, records):
    """A type in the page's notation. The records that it names are added to `records`."""
    match kind:
        case inspect.StructType():
            records[kind.cls.__name__] = kind
            return kind.cls.__name__
        case inspect.UnionType():
            return "|".join(notation(member, records) for member in kind.types)
        case inspect.LiteralType():
            return "|".join(map(json.dumps, sorted(kind.values)))
        case inspect.VarTupleType():
            length = bounds(kind.min_length, kind.max_length)[1:-1]
            return f"[{notation(kind.item_type, records)}{length and ', '}{length}]"
        case inspect.DictType(min_length=None, max_length=None):
            return f"{{{notation(kind.key_type, records)}: {notation(kind.value_type, records)}}}"
        case inspect.BytesType():
            return "bytes" + bounds(kind.min_length, kind.max_length)
        case inspect.IntType(gt=None):
            return "int" + bounds(kind.ge, kind.le if kind.lt is None else kind.lt - 1)
        case inspect.StrType(pattern=None):
            return "string" + bounds(kind.min_length, kind.max_length)
        case inspect.StrType(min_length=None, max_length=None):
            pattern = re.fullmatch(r"\\A(?:\(\?:)?(.*?)\)?\\Z", kind.pattern)[1]
            return f"string({pattern})"
    return {inspect.BoolType: "bool", inspect.NoneType: "null"}[type(kind)]


def notation(kind, records):
    text = spelled_out(kind, records)
    return next((name for name, named in NAMED.items() if kind == named), text)


def field_table(record, records):
    table = [(record.tag_field, json.dumps(record.tag))] if record.tag_field else []
    for field in record.fields:
        text = notation(field.type, records)
        if not field.required and field.default is field.default_factory is msgspec.NODEFAULT:
            text += ", optional"
        elif not field.required:
            default = (
                field.default_factory() if field.default is msgspec.NODEFAULT else field.default
            )
            # A record whose fields all have their defaults is an empty object.
            empty = isinstance(default, msgspec.Struct) and default == type(default)()
            text += f" = {json.dumps({} if empty else default)}"
        table.append((field.encode_name, text))
    return [f"{name}: {text}" for name, text in table]


def test_every_record_has_its_table():
    records, tables = {}, {}
    for root in (parcel.Parcel, Statement, Entry, Roster, Service):
        notation(inspect.type_info(root), records)
    while unvisited := records.keys() - tables.keys():
        record = records[name := unvisited.pop()]
        assert record.forbid_unknown_fields
        tables[name] = field_table(record, records)
    written = {}
    for line in block("records"):
        if not line.startswith(" "):
            fields = written[line] = []
        else:
            fields.append(line.strip())
    assert written == tables


def test_the_named_types():
    assert block("types") == [f"{name}: {spelled_out(kind, {})}" for name, kind in NAMED.items()]


# Names and numbers.


def test_the_checks_are_numbered_as_in_the_code():
    numbered = [(str(number), name) for number, name in enumerate(get_args(Check), 1)]
    assert re.findall(r"(?m)^### (\d+)\. `(\w+)`$", PAGE) == numbered
    assert set(re.findall(r"(\d+) ([a-z]+)", verifier.__doc__)) == set(numbered)


PHRASES = [
    f"key identifier {challenge.KEY_ID} ",
    f"public key {challenge.KEY.config.public_key.hex()}",
    f"X25519 ({challenge.KEY.config.kem_id:#06x}), HKDF",
    f"HKDF-SHA256 ({keyconfig.SUITES[0][0]:#06x}), AES-128-GCM ({keyconfig.SUITES[0][1]:#06x})",
    f"P-256 (`{hpke.P256:#06x}`) and X-Wing (`{hpke.XWING:#06x}`)",
    f"*nonce* is {challenge.NONCE_SIZE} new",
    f"`POST https://{constants.AUTHORITY}/challenge`",
    f"`GET {constants.LOG_PREFIX}tile",
    f"`{constants.GATEWAY_PATH}`",
    f"inner field `{constants.ERROR_FIELD}`",
    f"| `{cover.CODING}` | `{cover.Mode.STREAM}` for",
    f"otherwise `{cover.Mode.HOLD}`",
    f"`Content-Type: {media.REQUEST}` | `Content-Type: {media.RESPONSE}`",
    f"`Content-Type: {media.CHUNKED_REQUEST}`, `Incremental: ?1`",
    f"?1` | `Content-Type: {media.CHUNKED_RESPONSE}`",
    f"`{media.KEY_PROBLEM}`",
    f"with {framing.MAX_CHUNK:,} bytes of plaintext",
    f"A sealed request is at most {constants.MAX_SEALED_REQUEST >> 20} MiB",
    f"a `Parcel` of at most {constants.MAX_EVIDENCE >> 20} MiB",
    f"inflates to at most {MAX_ROSTER >> 20} MiB",
    f"null above {MAX_STAPLED_ROSTER >> 10} KiB",
    f"`nonce ‖ {challenge.VERSION:#04x} ‖ brief`",
    f"differ by at most {twins.MAX_DISAGREEMENT:g} second",
    f"than {1 + twins.DRIFT:g} times the longer reading, plus {twins.SLACK:g} seconds",
    f"The first class is {padding.FLOOR:,} bytes",
    f"t ≤ now + {witnesses.CLOCK_SKEW}`",
    " ".join(witnesses.PUBLIC),
    f"- {verifier.MAX_EVIDENCE_AGE:,} seconds after the check",
    f"stop using it {verification.MARGIN} seconds before",
    f"set aside for {fleet.FIRST_BACK_OFF} seconds",
    f"its ceiling of {credit.CEILING // credit.UNIT}",
    f"The first lasts {credit.FIRST_PAUSE} seconds",
    f"or {relay.HUNG:g} seconds of silence",
    f"any of the first {measure.MAX_VCPUS}.",
    f"The report has {snp_report.SIZE:,} bytes",
    f"`{snp.CHIP_ID_OID}` holds the chip id",
    *(f"{product} {key}" for key, product in snp.ARKS.items()),
    f"P-384 key: {nvidia.ROOT_KEY.hex()} ",
    f"`iss` is `{nvidia.ISSUER}`, `sub` is `{nvidia.SUBJECT}`",
    f"{nvidia.CLOCK_SKEW} ≤ now < exp`",
    f"Fetch {batch.MAX_COUNT} at once: `POST ISSUER{issuance.REQUEST_PATH}`",
    f"{batch.REQUEST_TYPE} the TokenRequests, of {batch.REQUEST_SIZE} bytes",
    batch.RESPONSE_TYPE,
    f"| `{cache.FIELD}` |",
    f"`DELETE {cache.PATH}`",
    f"after {cache.IDLE} idle seconds",
    f"{tdx.MAX_QUOTE >> 10} KiB for a TDX quote, {tdx.MAX_COLLATERAL >> 20} MiB for collateral",
    f"{pki.MAX_CERTIFICATE >> 10} KiB for a certificate or a chain in the collateral",
    f"and {snp.MAX_CRL >> 10} KiB for AMD's",
    f"GPUs of the answer, 1 to {gpu_report.MAX_GPUS}.",
    f"at most {note.MAX_SIZE >> 10} KiB and {note.MAX_SIGNATURES} signature lines",
]


def test_nvidias_claims():
    section = PAGE[PAGE.index("```\nmeasres") : PAGE.index("## Matching")]
    common, old, new = section.split("\nIf ")
    both = {name: json.loads(value) for name, value in re.findall(r"(?m)^(\S+): (.*)", common)}
    good = dict(re.findall(r'`(x-\S+)` is `"(\w+)"`', new))
    old, new = (re.findall(r"(?m)^    (\S+)", text) for text in (old, new))
    written = {"2.0": both | dict.fromkeys(old, True), "3.0": both | dict.fromkeys(new, good)}
    assert written == nvidia.REQUIRED


def test_amds_layouts():
    for name, number, *places in rows("| level |"):
        name = name.strip("`")
        assert snp.TCB_OIDS[name] == f"1.3.6.1.4.1.3704.1.3.{number}"
        layouts = (snp_report.TCB_LAYOUT[product] for product in ("Genoa", "Turin"))
        assert places == [str(layout.get(name, "none")) for layout in layouts]
    fields = snp_report.FIELDS.values()
    for at, size in re.findall(r"(?m)^    (0x\w{3}) +(\d+)", PAGE):
        assert int(at, 16) in {start for start, _ in fields}
        assert int(at, 16) + int(size) in set(map(sum, fields))


def test_the_td_attributes():
    """dcap-qvl decides these, so a new version of it could change them."""
    factory, now = Factory.generate(), int(time.time())
    vm, intel = Vm(factory, "tdx", "a", b"compose"), factory.intel
    key, collateral = intel.pck(unhex(vm.hardware_id)), json.dumps(intel.collateral(now))
    listed = re.search(r"have bit (28, and no others but [^.]*)", PAGE)[1]
    spans = re.findall(r"(\d+)(?: to (\d+))?", listed)
    allowed = {bit for low, high in spans for bit in range(int(low), int(high or low) + 1)}

    def passes(bits):
        raw = intel.quote(key, vm.measurements, bytes(64), attributes=sum(1 << b for b in bits))
        with contextlib.suppress(VerificationError):
            return tdx.verify(types.TdxQuote(raw, collateral), types.Policy(), factory.roots, now)

    assert passes(allowed)
    assert [bit for bit in range(64) if bit not in allowed and passes({28, bit})] == []


def test_the_minimised_example():
    given, sealed = re.findall(r'(?m)^    (\{"m.*)', PAGE)
    call = minimal.parse("POST", "/v1/chat/completions", [], given.encode())
    assert call.minimal(Model("m", "0" * 64, "vllm"))[1] == sealed.encode()


def test_the_constants():
    text = " ".join(PAGE.split())
    assert [phrase for phrase in PHRASES if phrase not in text] == []


def refusals_in_the_source():
    """Each status and code that the gateway, or the code under it, can refuse with."""
    found = set()
    for path in [*ROOT.glob("gateway/**/*.py"), *ROOT.glob("core/**/*.py")]:
        source = re.sub(r"\w*Code\.([A-Z_]+)", lambda m: f'"{m[1].lower()}"', path.read_text())
        found |= set(re.findall(r"""\b(?:Refusal|__init__)\(\s*(\d+),\s*["'](\w+)""", source))
        if "minimal" not in path.relative_to(ROOT).parts:
            continue
        # A rule raises `Unfit` with a code, which becomes a refusal with status 400.
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Call(func=ast.Name("Unfit"), args=[_, ast.Constant(code)]) | ast.keyword(
                    "code", ast.Constant(str(code))
                ):
                    found.add(("400", code))
    return found


def test_the_refusals():
    assert {
        (status, code)
        for statuses, codes, _ in rows("### Refusals") + rows("### Clear errors")
        for status in statuses.split(", ")
        for code in re.findall(r"\w+", codes)
    } == refusals_in_the_source()


# The vectors.


def test_the_page_lists_the_vectors():
    listed = {
        name for names, _ in rows("## Test vectors") for name in re.findall(r"[\w.-]+", names)
    }
    assert listed == {path.name for path in DOCS.glob("vectors/*.json*")}


def test_the_legend_explains_the_whole_request_table():
    table = vector("request-table")
    legend = table["legend"]
    assert {"legend", *legend["table"]} == table.keys()
    assert legend["route"].keys() == set(Route.__struct_fields__)
    kinds = {kind.__struct_config__.tag: kind for kind in Rule.__subclasses__()}
    assert legend["rule"].keys() == kinds.keys()
    for name, kind in kinds.items():
        assert set(re.findall(r"`(\w+)`", legend["rule"][name])) == set(kind.__struct_fields__)


def opened(key, sealed, *, chunked):
    request = sealing.server_request(key, chunked=chunked)
    return sealing.drain(request, [sealed]), request


def test_the_challenge():
    given = {name: unhex(value) for name, value in vector("challenge").items()}
    key = keyconfig.GatewayKey.from_private_bytes(0, hpke.X25519, given["private_key"])
    assert key.config.encode() == challenge.KEY.config.encode() == given["key_config"]
    ours, _ = challenge.seal(given["nonce"], constants.MAX_EVIDENCE)
    for sealed in (given["sealed_request"], ours):
        assert opened(challenge.KEY, sealed, chunked=False)[0] == given["request"]


def test_the_statement_binding():
    for given in vector("binding")["statements"]:
        assert statement_binding(unhex(given["statement"])).hex() == given["binding"]


def test_the_nonce_trees():
    for tree in vector("binding")["trees"]:
        leaves = [merkle.leaf_hash(unhex(nonce)) for nonce in tree["nonces"]]
        root, paths = merkle.inclusion_proofs(leaves)
        assert root.hex() == tree["root"]
        proofs = msgspec.convert(tree["proofs"], list[NonceProof])
        assert proofs == [NonceProof(index, len(leaves), path) for index, path in enumerate(paths)]


def test_the_size_classes():
    given, expected = vector("size-classes"), padding.FLOOR
    assert "`c + 16 \N{MULTIPLICATION SIGN} floor(12 \N{MULTIPLICATION SIGN} c / 1600)`" in PAGE
    for size in given["classes"]:
        assert size == expected == padding.size_class(size)
        expected += 16 * (12 * size // 1600)
        assert padding.size_class(size + 1) == expected
    assert expected >= constants.MAX_SEALED_REQUEST
    for example in given["examples"]:
        assert padding.size_class(example["size"]) == example["class"]


def uncovered(response):
    decoder, unshaper = bhttp.ResponseDecoder(), cover.Unshaper()
    data = sealing.drain(unshaper, [sealing.drain(decoder, [response])])
    assert dict(decoder.head.fields) == {"content-encoding": cover.CODING}
    return {**unshaper.head._asdict(), "data": data.hex()}


@pytest.mark.parametrize("given", vector("cover"), ids=lambda given: given["name"])
def test_a_covered_answer(given):
    if given["answer"]:
        assert uncovered(unhex(given["response"])) == given["answer"]
    else:
        with pytest.raises(FormatError):
            uncovered(unhex(given["response"]))


def test_the_exchange(monkeypatch):
    given = vector("exchange")
    key = keyconfig.GatewayKey.from_private_bytes(1, hpke.XWING, unhex(given["private_key"]))
    assert key.config.encode().hex() == given["key_config"]
    padded, request = opened(key, unhex(given["sealed_request"]), chunked=True)
    assert padded == padding.pad(unhex(given["request"]))
    assert len(padded) == given["padded_size"]

    # Its nonce is all that is random in a response.
    sealed, response = unhex(given["sealed_response"]), unhex(given["response"])
    monkeypatch.setattr(exchange.secrets, "token_bytes", lambda size: sealed[:size])
    sealer = request.response()
    assert (
        sealer.seal_frames(response, given["chunk_size"]) + sealer.seal(b"", final=True) == sealed
    )
    assert uncovered(response) == given["answer"]


EVIDENCE = ["evidence-tdx", "evidence-snp", "evidence-dstack"]
SUITES = [*map(vector, EVIDENCE), *vector("evidence-forged"), *vector("evidence-real")]
CASES = [(suite["input"], case) for suite in SUITES for case in suite["cases"]]


@pytest.mark.parametrize("name", EVIDENCE)
def test_whole_evidence(name):
    order = []
    check, found = verdict(vector(name)["input"], lambda check, _: order.append(check))
    assert check is None
    assert vector(name)["expected"].items() <= found.items()
    numbers = ", ".join(str(get_args(Check).index(check) + 1) for check in order)
    assert f"in the order **{numbers}**" in PAGE


@pytest.mark.parametrize(("given", "case"), CASES, ids=[case["name"] for _, case in CASES])
def test_edited_evidence(given, case):
    check, found = verdict(edited(given, case["edits"]))
    assert check == case["check"], found
    assert found == case.get("expected", found)


@pytest.mark.parametrize("name", EVIDENCE)
def test_the_parcels(name):
    given = vector(name)
    evidence, parts = parcel.unpack(unhex(given["parcel"]), {})
    assert evidence == msgspec.convert(given["input"]["evidence"], Evidence)
    assert parcel.unpack(unhex(given["brief_parcel"]), parts) == (evidence, parts)
    with pytest.raises(parcel.MissingPart):
        parcel.unpack(unhex(given["brief_parcel"]), {})


@pytest.mark.parametrize("given", vector("twins"), ids=lambda given: given["name"])
def test_twins(given):
    rest = {"attested": {"statement": b"", "quote": b""}}
    sightings = [each | rest | {"run": each["run"].encode()} for each in given["sightings"]]
    found = twins.find("", msgspec.convert(sightings, list[twins.Sighting]))
    assert (found and found.runs) == given["runs"]


def test_each_check_has_a_case():
    assert {case["check"] for _, case in CASES} == {*get_args(Check), "config", None}
