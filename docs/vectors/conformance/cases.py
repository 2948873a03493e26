"""Each case changes one thing. It yields its name, the check that must fail, and the changes."""

import copy
import dataclasses
import json
import struct
import zlib
from operator import methodcaller

import msgspec
from cryptography.x509 import NameOID
from forge import COMPOSE, GONE, KEYS, NONCE, NOW, POLICY, WITNESSES, at, factory, flip, plain, put
from msgspec.structs import replace

from support import tlog
from underseal_core.attestation import nvidia, pki, snp
from underseal_core.dates import rfc3339
from underseal_core.ohttp import keyconfig
from underseal_core.protocol import challenge, parcel
from underseal_core.protocol.evidence import Evidence
from underseal_core.schema import digest, to_json
from underseal_core.tlog import merkle
from underseal_core.tlog.keys import KeyType, Signer, Verifier
from underseal_core.workload.dstack.events import Event
from underseal_sandbox.hardware import amd, dstack
from underseal_sandbox.hardware.authority import ALWAYS, Identity

SAFE = 1 << 28
UNTIMELY = {"expired": (0, NOW - 1), "not yet valid": (NOW + 1, ALWAYS[1])}
OPERATOR = {"untrusted": ["operator"]}


def case(name, check, **changes):
    return name, check, changes


def swap(old, new):
    return lambda text: text.replace(old, new, 1)


def reissued(identity, issuer, name=None, **options):
    """The same key in another certificate, with the same vendor's extensions."""
    held = pki.load(identity.der, "it")
    name = name or held.parsed.subject.get_attributes_for_oid(NameOID.COMMON_NAME)[0].value
    kept = {"ca": held.is_ca, "extensions": held.vendor_extensions}
    return Identity(name, identity.key, issuer, **kept | options)


def impostor(identity, other):
    """Signs in one's name with another's key."""
    made = copy.copy(identity)
    made.key = other.key
    return made


def tdx():
    no, intel = "hardware", factory().intel
    chip, other = factory().chip_id("tdx", "a"), intel.pck(b"x" * 16)
    yield case("a version 5 quote", None, tdx={"version": 5})
    yield case("a relaunch is advised", no, tdx={"version": 5, "patched_since_launch": True})
    for name, bits in {
        "debug": 1,
        "profiling": 16,
        "migration": 1 << 29,
        "SERVTD_EXT": 1 << 17,
        "bit 40": 1 << 40,
    }.items():
        yield case(f"a TD with {name}", no, tdx={"attributes": SAFE | bits})
    yield case("version 5 with debug", no, tdx={"version": 5, "attributes": SAFE | 1})
    yield case("a service TD", no, tdx={"version": 5}, body=flip(-1))
    yield case("a quote of version 3", no, body=at(0, b"\3"))
    yield case("another type of key", no, body=at(2, b"\3"))
    yield case("a module below every level", no, body=at(48, b"\0"))
    yield case(
        "a QE in debug mode",
        no,
        qe=at(48, b"\x17"),
        qe_identity=put("attributesMask", "0" * 32),
    )
    yield case("a PCK certificate that a chip issued", no, pck=reissued(intel.pck(chip), other))
    yield case("no SEPT_VE_DISABLE", no, tdx={"attributes": 0})
    yield case("another QE vendor", no, tdx={"qe_vendor": bytes(16)})
    yield case("another module's signer", no, tdx={"module_signer": b"x" * 48})
    for name, offset in {
        "header": 30,
        "signature": 640,
        "key": 710,
        "QE report": 800,
        "QE data": 1230,
    }.items():
        yield case(f"a changed {name}", no, raw=flip(offset))
    yield case("a padded quote", None, raw=lambda raw: raw + bytes(9))
    yield case("a quote too large", no, raw=lambda raw: raw + bytes(32 << 10))
    yield case("a cut quote", no, raw=lambda raw: raw[:900])
    yield case(
        "an enclave's quote", no, raw=lambda raw: at(4, bytes(4))(raw[:48]) + bytes(384) + raw[632:]
    )
    yield case("QE data that is longer than what is signed", no, raw=longer_qe_data)
    outdated, lax = intel.pck(chip, outdated=True), put("hardware tdx_statuses", ["OutOfDate"])
    yield case("an outdated chip", no, pck=outdated)
    yield case("an outdated chip that the policy admits", None, pck=outdated, service=lax)
    yield case("that policy, and no trust", no, pck=outdated, service=lax, **OPERATOR)
    yield case("a key of no chip", no, pck=intel.signer)
    yield case(
        "a forged PCK certificate",
        no,
        pck=reissued(intel.pck(chip), impostor(intel.platform_ca, other)),
    )
    revoked = intel.collateral(NOW, revoked=chip)
    yield case("a revoked chip", no, collateral=revoked)
    yield case(
        "a revoked chip behind another CRL",
        no,
        collateral=revoked | {"pck_crl": revoked["root_ca_crl"]},
    )
    for name, who in {"CA": intel.platform_ca, "TCB signer": intel.signer}.items():
        yield case(
            f"a revoked {name}",
            no,
            collateral=put("root_ca_crl", intel.root.crl(NOW, 9, [who.serial]).hex()),
        )
    posing = copy.copy(other)
    posing.chain = intel.pck(chip).chain
    yield case(
        "a chip that poses as another",
        "node",
        pck=posing,
        collateral=put("pck_certificate_chain", other.chain.decode()),
    )
    yield case("an empty chain in the collateral", no, collateral=put("pck_certificate_chain", ""))
    for part in ("tcb_info", "qe_identity"):
        longer = put(f"{part}_issuer_chain", lambda chain: chain + intel.root.pem.decode())
        yield case(f"{part} under a chain of three", no, collateral=longer)
        padded = put(f"{part}_issuer_chain", lambda chain: chain + "\n" * (16 << 10))
        yield case(f"{part} under a chain too large", no, collateral=padded)
    padded = put("pck_certificate_chain", intel.pck(chip).chain.decode() + "\n" * (16 << 10))
    yield case("a PCK chain too large", no, collateral=padded)
    yield case("collateral with an unknown key", None, collateral=put("other", "text"))
    brief_ca = reissued(intel.platform_ca, intel.root, validity=(0, NOW + 99))
    for name, chain in {"nobody": "", "a CA that ends soon": brief_ca.chain.decode()}.items():
        unread = put("pck_crl_issuer_chain", chain)
        yield case(f"a CRL said to be by {name}", None, collateral=unread)
    yield case(
        "a revoked chip that signs the CRL",
        no,
        collateral=revoked
        | {
            "pck_crl": intel.pck(chip).crl(NOW, 99).hex(),
            "pck_crl_issuer_chain": intel.pck(chip).chain.decode(),
        },
    )
    yield case("collateral too large", no, collateral_text=lambda text: text + " " * (1 << 20))
    for part, signer in {"pck_crl": intel.platform_ca, "root_ca_crl": intel.root}.items():
        yield case(f"{part} ends soon", None, collateral=put(part, signer.crl(NOW, 99).hex()))
        yield case(f"{part} expired", no, collateral=put(part, signer.crl(NOW, -1).hex()))
        yield case(
            f"{part} forged", no, collateral=put(part, impostor(signer, other).crl(NOW, 99).hex())
        )
    yield case(
        "a PCK certificate that ends soon",
        None,
        pck=lambda pck: reissued(pck, intel.platform_ca, validity=(0, NOW + 99)),
    )
    for name, validity in UNTIMELY.items():
        yield case(
            f"a PCK certificate {name}",
            no,
            pck=reissued(intel.pck(chip), intel.platform_ca, validity=validity),
        )
    for part in ("tcb_info", "qe_identity"):
        yield case(f"{part} ends soon", None, **{part: put("nextUpdate", rfc3339(NOW + 99))})
        yield case(
            f"{part} with a bad signature", no, collateral=put(part, lambda text: text + " ")
        )
        for name, signer in {
            "a chip": other,
            "an expired signer": reissued(intel.signer, intel.root, validity=(0, NOW - 1)),
            "a forged signer": reissued(intel.signer, impostor(intel.root, other)),
        }.items():
            yield case(f"{part} by {name}", no, **{f"{part}_signer": signer})
        for path, value in {
            "nextUpdate": rfc3339(NOW),
            "issueDate": rfc3339(NOW + 9),
            "id": "SGX",
            "version": 1,
            "tcbLevels": [],
            "tcbLevels 0 tcbStatus": "Revoked",
        }.items():
            yield case(f"{part}: {path} is {value}", no, **{part: put(path, value)})
    module, level = "tdxModuleIdentities 0", "tcbLevels 0"
    for path, value in {
        "fmspc": "0" * 12,
        f"{level} tcb pcesvn": 99,
        f"{level} tcb sgxtcbcomponents 15 svn": 99,
        f"{level} tcb tdxtcbcomponents 2 svn": 99,
        f"{module} id": "TDX_02",
        f"{module} attributes": "1" * 16,
        f"{module} {level} tcb isvsvn": 99,
    }.items():
        yield case(f"tcb_info: another {path}", no, tcb_info=put(path, value))
    for path, value in {
        "mrsigner": "0" * 64,
        "isvprodid": 1,
        "miscselect": "01000000",
        "attributes": "0" * 32,
        f"{level} tcb isvsvn": 99,
        f"{level} tcbStatus": "OutOfDate",
    }.items():
        yield case(f"qe_identity: another {path}", no, qe_identity=put(path, value))
    images = [factory().image("snp"), factory().image("tdx")]
    yield case("images of both platforms", None, release=put("images", images))
    yield case("an app id", None, app_id=bytes(20))
    yield case("an app id that is not told", "release", app_id=bytes(20), boot=b"")
    for register in ("mrtd", "rtmr0", "rtmr1", "rtmr2"):
        yield case(f"another {register}", "release", release=put(f"images 0 {register}", "0" * 96))
    for kind, check in {"gpu_prod": None, "prod-dev": "release", "staging": "release"}.items():
        yield case(f"an image of the kind {kind}", check, release=put("images 0 vm_type", kind))


def longer_qe_data(raw):
    def grown(offset, size):
        return at(
            offset,
            (int.from_bytes(raw[offset : offset + size], "little") + 1).to_bytes(size, "little"),
        )

    return grown(632, 4)(grown(766, 4)(grown(1218, 2)(raw[:1252] + b"\0" + raw[1252:])))


def sev_snp():
    no, vendor = "hardware", factory().amd
    vcek = vendor.vcek(factory().chip_id("snp", "a"), amd.CURRENT)
    for name, (offset, data, check) in {
        "version 1": (0, b"\1", no),
        "version 2": (0, b"\2", None),
        "version 6": (0, b"\6", no),
        "debug": (10, b"\x0b", no),
        "a migration agent": (10, b"\x07", no),
        "VMPL 3": (0x30, b"\3", None),
        "VMPL 4": (0x30, b"\4", no),
        "another algorithm": (0x34, b"\2", no),
        "a VLEK": (0x48, b"\4", no),
        "another product": (0x189, b"\1", no),
        "an unknown processor": (0x188, b"\1", no),
        "another chip": (0x1D0, bytes(8), no),
        "a masked chip": (0x1A0, bytes(64), None),
    }.items():
        yield case(f"a report with {name}", check, report=at(offset, data))
    for name, offset in {"r": 0x2A0, "the padding of s": 0x2A0 + 143}.items():
        yield case(f"a change to {name}", no, raw=flip(offset))
    yield case("a report too long", no, raw=lambda raw: raw + b"\0")
    for name, offset in snp.TCB_LAYOUT["Genoa"].items():
        level = getattr(amd.CURRENT, name)
        yield case(f"{name} is not the VCEK's", no, report=at(0x180 + offset, b"\xff"))
        yield case(f"{name} was low at launch", no, report=at(0x1F0 + offset, b"\0"))
        low = replace(amd.CURRENT, **{name: level - 1})
        yield case(f"{name} is low now", no, tcb=low, report=at(0x1F0, b"\xff" * 8))
    yield case(
        "mitigations that version 3 cannot state",
        no,
        service=put("hardware snp_floor Genoa mitigations", 1),
        report=at(0x1F8, b"\xff" * 16),
    )
    forged = impostor(vendor.ask, vendor.ark)
    yield case("a forged VCEK", no, vcek=reissued(vcek, forged))
    yield case("a VCEK of no chip", no, vcek=reissued(vcek, vendor.ask, extensions={}))
    yield case(
        "a VCEK that ends soon", None, vcek=reissued(vcek, vendor.ask, validity=(0, NOW + 99))
    )
    yield case("a forged ASK", no, ask=reissued(vendor.ask, impostor(vendor.ark, vendor.ask)).der)
    yield case("an ASK of another name", no, ask=reissued(vendor.ask, vendor.ark, "other").der)
    yield case("an ASK that is no CA", no, ask=reissued(vendor.ask, vendor.ark, ca=False).der)
    yield case("an ARK that did not sign itself", no, ark=flip(-1))
    yield case("bytes after a VCEK", no, vcek_der=lambda der: der + b"\0")
    yield case("bytes after a CRL", no, crl=lambda der: der + b"\0")
    yield case("a VCEK that names two algorithms", no, vcek_der=flip(-262))
    yield case("another root", no, service=put("simulated amd", "0" * 64))
    yield case(
        "a certificate too large",
        no,
        vcek=reissued(
            vcek,
            vendor.ask,
            extensions={**pki.load(vcek.der, "it").vendor_extensions, "1.2.3": bytes(16 << 10)},
        ),
    )
    for name, validity in UNTIMELY.items():
        yield case(f"a VCEK {name}", no, vcek=reissued(vcek, vendor.ask, validity=validity))
        yield case(
            f"an ASK {name}", no, ask=reissued(vendor.ask, vendor.ark, validity=validity).der
        )
        yield case(f"an ARK {name}", no, ark=reissued(vendor.ark, None, validity=validity).der)
    yield case("a revoked ASK", no, crl=vendor.crl(NOW, revoked=True))
    yield case("a CRL too large", no, crl=vendor.ark.crl(NOW, 99, [1] * 3300))
    nameless = reissued(vendor.ark, None, "ARK-Other")
    ask = reissued(vendor.ask, nameless).der
    yield case("a root of no product", no, ark=nameless.der, ask=ask)
    yield case("a forged CRL", no, crl=flip(-1))
    yield case("a CRL that has just ended", no, crl=vendor.crl(NOW, 0))
    yield case("a CRL from the future", no, crl=vendor.crl(NOW + 9999))
    yield case("a CRL that ends soon", None, crl=vendor.crl(NOW, 99))


def turin():
    floor = put("hardware snp_floor Turin mitigations", 5)
    for name, launch, now, check in (
        ("always", 7, 5, None),
        ("only now", 4, 5, "hardware"),
        ("only at launch", 5, 1, "hardware"),
    ):
        yield case(
            f"mitigations {name}",
            check,
            service=floor,
            report=at(0x1F8, struct.pack("<QQ", launch, now)),
        )
    lax = put("hardware tdx_statuses", ["OutOfDate"])
    yield case("a lax policy for TDX, and no trust", "release", service=lax, **OPERATOR)
    other = {"workload": "dstack", "images": [dstack.dstack_image()]}
    yield case("a release for dstack too", None, releases=lambda r: [r[0] | other, *r])
    yield case("fmc is low", "hardware", service=put("hardware snp_floor Turin fmc", 1))


def gpu():
    no, vendor = "gpu", factory().nvidia
    signer = vendor.signer(NOW // 86400)[1]
    for version, required in nvidia.REQUIRED.items():
        yield case(f"claims {version}", None, version=version)
        for name, wanted in required.items():
            yield case(f"claims {version} lack {name}", no, version=version, claims=put(name, GONE))
            for inner in wanted if isinstance(wanted, dict) else [""]:
                wrong = False if wanted is True else "other"
                yield case(
                    f"claims {version}: wrong {name} {inner}",
                    no,
                    version=version,
                    claims=put(f"{name} {inner}", wrong),
                )
    for name, value in {
        "secboot": 1,
        "eat_nonce": "0" * 64,
        "x-nvidia-error-details": {"code": 1},
    }.items():
        yield case(f"a GPU's {name} is {value}", no, claims=put(name, value))
    for name, value in {
        "iss": "other",
        "sub": "other",
        "nbf": NOW + 61,
        "exp": NOW,
        "x-nvidia-ver": "4.0",
        "x-nvidia-overall-att-result": False,
    }.items():
        yield case(f"the overall {name} is {value}", no, overall=put(name, value))
    yield case("a token from a clock that is ahead", None, overall=put("nbf", NOW + 60))
    yield case("a token that ends soon", None, overall=put("exp", NOW + 99))
    yield case("a token for another nonce", no, boot_report_data=flip(63))
    for name, nonce in {"zeros": bytes(32), "a VM's id": b"x" * 16 + bytes(16)}.items():
        named = put("eat_nonce", nonce.hex())
        yield case(
            f"a nonce of {name}",
            no,
            boot_report_data=at(32, nonce),
            overall=named,
            gpus=lambda each, named=named: list(map(named, each)),
        )
    yield case("error details that are text", None, claims=put("x-nvidia-error-details", ""))
    yield case("65 GPUs", no, gpus=lambda each: each[:1] * 65)
    yield case("an answer of three items", no, answer=lambda answer: answer[:-1] + b",1]")
    yield case("an overall token of three items", no, answer=swap(b'"],', b'",1],'))
    yield case("no GPUs", no, gpus=[])
    yield case("a GPU left out", no, tokens=put("GPU-1", GONE))
    yield case(
        "a GPU's token that is not the listed one",
        no,
        tokens=put("GPU-1", lambda token: token + "A"),
    )
    yield case("a bad signature", no, jwt=lambda token: token[:-8] + "A" * 8)
    yield case("a token of four parts", no, jwt=lambda token: token + ".")
    yield case("another algorithm", no, header=put("alg", "ES256"))
    yield case(
        "an unknown critical header", no, header=lambda header: header | {"crit": ["x"], "x": 1}
    )
    yield case("an answer too large", no, answer=lambda answer: answer + b" " * (1 << 20))
    yield case("no intermediate", no, chain=lambda chain: chain[:1])
    yield case(
        "a forged signer", no, signer=reissued(signer, impostor(vendor.intermediate, signer))
    )
    yield case(
        "an expired signer", no, signer=reissued(signer, vendor.intermediate, validity=(0, NOW))
    )
    yield case(
        "a signer that ends soon",
        None,
        signer=reissued(signer, vendor.intermediate, validity=(0, NOW + 99)),
    )
    for name, made in {
        "forged": reissued(vendor.intermediate, impostor(vendor.root, signer)),
        "no CA": reissued(vendor.intermediate, vendor.root, ca=False),
        "expired": reissued(vendor.intermediate, vendor.root, validity=(0, NOW)),
    }.items():
        yield case(f"an intermediate that is {name}", no, chain=[signer.der, made.der])
    yield case("a boot quote that is not vouched for", no, statement=put("boot_quote", "0" * 64))
    yield case("a boot quote of another chip", no, boot_pck=factory().intel.pck(b"x" * 16))
    yield case(
        "a boot quote of other software",
        no,
        boot_measured=lambda was: dataclasses.replace(was, rtmr3="0" * 96),
    )
    yield case("a boot quote in debug mode", no, boot_tdx={"attributes": SAFE | 1})
    yield case(
        "a boot quote that ends soon", None, boot_tcb_info=put("nextUpdate", rfc3339(NOW + 99))
    )


def snp_gpu():
    yield case("a boot quote of a twin", "gpu", boot_report=flip(0x140))


def backend():
    optional, no_token = put("models 0 backend gpu", False), put("backends m token", None)
    yield case("a quote that is not vouched for", "backend", statement=put("backends m", "0" * 64))
    yield case("debug mode", "backend", boot_tdx={"attributes": SAFE | 1})
    yield case("a dev image", "backend", release=put("models 0 backend images 0 vm_type", "dev"))
    yield case("no trust in the operator", "backend", **OPERATOR)
    yield case("trust in the operator", None, trust={"trust_operator": True}, **OPERATOR)
    yield case("a GPU that fails", "gpu", claims=put("secboot", False))
    yield case("a token that ends soon", None, overall=put("exp", NOW + 99))
    yield case("an optional GPU without a token", "gpu", release=optional, evidence=no_token)
    yield case(
        "no GPU, and none needed",
        None,
        release=optional,
        evidence=no_token,
        boot_report_data=bytes(64),
    )
    yield case("no GPU, but one is needed", "gpu", evidence=no_token, boot_report_data=bytes(64))


def dstack_boot():
    no, events = "release", dstack.boot_events(COMPOSE, gpu=False)
    for number, event in enumerate(events):
        before, after = events[:number], events[number + 1 :]
        yield case(f"no {event.name}", no, events=before + after)
        yield case(f"another {event.name}", no, events=[*before, Event(event.name, b"x"), *after])
    yield case("an event of another name", no, events=[Event("x", b""), *events[1:]])
    yield case("an event after the boot", no, events=[*events, Event("x", b"")])
    yield case("events that were not measured", no, events=events[1:], boot=to_json(events))
    yield case(
        "a later release of other software",
        None,
        releases=lambda r: [*r, r[0] | {"compose_sha256": "0" * 64, "expires": NOW + 10**7}],
    )
    posing = {"compose_sha256": digest(b"{}"), "expires": NOW + 10**7}
    yield case("a release named like another event", None, releases=lambda r: [*r, r[0] | posing])
    for version, check in {"0.6.4": None, "0.10.0": None, "0.5.9": no, "0.7.0-rc1": no}.items():
        yield case(f"dstack {version}", check, release=put("images 0 version", version))


def dstack_gpu():
    events = dstack.boot_events(COMPOSE, gpu=False)
    yield case("no GPU's event", "release", events=events)
    yield case(
        "no GPU's event, and one more at the end", "release", events=[*events, Event("x", b"")]
    )
    for place, check in {7: None, 8: "release"}.items():
        yield case(
            f"the GPU's event at {place}",
            check,
            events=[*events[:place], Event("gpu-attestation", b""), *events[place:]],
        )


def statement():
    def listed(*entries):
        return b"".join(len(entry).to_bytes(2) + entry for entry in entries)

    key = KEYS[0].encode()
    yield case("X-Wing is preferred", None, keys=keyconfig.encode_list(KEYS))
    yield case("an unknown KEM beside a known one", None, keys=listed(b"\7\xff\xff", key))
    for name, keys in {
        "no keys": b"",
        "the public key": listed(key, challenge.KEY.config.encode()),
        "a list that is cut": listed(key, b"\7\xff\xff\0")[:-1],
        "a short entry": listed(key, b"\7"),
        "no known suite": listed(key[:35] + b"\0\4\0\1\0\x09"),
        "no known KDF": listed(key[:35] + b"\0\4\0\x09\0\1"),
        "no suites": listed(key, key[:35] + b"\0\0"),
        "half a suite": listed(key, key[:35] + b"\0\2\0\1"),
        "a wrong length": listed(key + b"\0\1\0\1"),
    }.items():
        yield case(name, "key", keys=keys)
    for name, value in {
        "version": 3,
        "more": 1,
        "age": 1.0,
        "expires": -1,
        "run": bytes(17),
        "models": ["a b"],
        "retiring": GONE,
    }.items():
        yield case(f"a statement with a bad {name}", "key", statement=put(name, value))
    for size, check in ((64 << 10, None), ((64 << 10) + 1, "hardware")):
        yield case(
            f"a statement of {size} bytes", check, statement_text=methodcaller("ljust", size)
        )
    yield case("a number in quotes", "key", statement=put("age", "1"))
    yield case("a statement that is not bound", "key", report_data=flip(0))
    yield case("no models", "model", statement=put("models", []))
    yield case("one model that is not listed", "model", statement=put("models", ["m", "x"]))
    yield case(
        "a nonce's index outside its tree",
        "freshness",
        evidence=put("nonce", {"index": 1, "size": 1, "path": []}),
        report_data=at(32, merkle.leaf_hash(NONCE)),
    )
    yield case(
        "a nonce's path too long",
        "freshness",
        evidence=put("nonce size", 1),
        report_data=at(32, merkle.leaf_hash(NONCE)),
    )
    yield case("a nonce's path too short", "freshness", evidence=put("nonce path", []))
    yield case("a hash too short", "freshness", sibling=bytes(31))
    yield case(
        "a hash too short on the left",
        "freshness",
        evidence=put("nonce", {"index": 1, "size": 2, "path": [bytes(31)]}),
        report_data=at(32, merkle.node_hash(bytes(31), merkle.leaf_hash(NONCE))),
    )
    yield case("a node that is listed for its model", None, listing=put("models", ["m"]))
    yield case("another machine under the name", "node", listing=put("hardware_id", "0" * 32))
    far = put("relay", ["http://localhost", "https://relay.example"])
    yield case("simulated, with one relay far away", "hardware", service=far)
    yield case(
        "simulated, far away and allowed", None, service=far, trust={"allow_simulated": True}
    )
    yield case("a grant that is text", "config", trust={"trust_operator": "false"})
    yield case("a witness that is no key", "config", trust={"witnesses": ["x"]})
    for address in (
        "http://relay.example",
        "https://a@relay.example",
        "https://a/?b",
        "https://a:0",
        "https://a:65536",
    ):
        yield case(f"the relay {address}", "config", service=put("relay", address))
    yield case("an issuer without TLS", "config", service=put("issuer", "http://issuer.example"))
    yield case("a max_age that is a float", "config", service=put("log max_age", 60.5))


def parcels():
    def packed(inner=bytes, outer=bytes, **fields):
        def change(evidence):
            whole = parcel.pack(
                msgspec.structs.replace(msgspec.convert(evidence, Evidence), **fields)
            )
            return outer(zlib.compress(inner(zlib.decompress(whole))))

        return change

    def log(size, count):
        return lambda whole: put(
            "log tiles", lambda was: was | dict.fromkeys(map(str, range(count)), bytes(size))
        )(whole)

    def wide(size):
        """Writes each value with a length, or as a number, of at least `size` bytes."""

        def write(value):
            if value is None:
                return b"\xc0"
            if isinstance(value, int):
                return bytes([0xCC + size // 2]) + value.to_bytes(size)
            if isinstance(value, dict):
                kind, items = 0xDD, b"".join(write(k) + write(v) for k, v in value.items())
            elif isinstance(value, list):
                kind, items = 0xDB, b"".join(map(write, value))
            else:
                kind, items = (0xD9, value.encode()) if isinstance(value, str) else (0xC4, value)
            return bytes([kind + size // 2]) + len(value).to_bytes(size) + items

        return lambda data: write(msgspec.msgpack.decode(data))

    def brief(evidence):
        return parcel.pack(msgspec.convert(evidence, Evidence), brief=True)

    yield case("a parcel", None, parcel=packed())
    for size in (2, 4):
        yield case(f"a parcel with lengths of {size} bytes", None, parcel=packed(wide(size)))
    yield case("an empty parcel", "hardware", parcel=b"")
    yield case("a brief parcel that was not asked for", "hardware", parcel=brief)
    yield case(
        "a parcel with a number for a key",
        "hardware",
        parcel=lambda whole: packed(swap(b"\xa10\xc4", b"\0\xc4"))(plain(log(1, 1)(whole))),
    )
    yield case("a parcel with a bad checksum", "hardware", parcel=packed(outer=flip(-1)))
    yield case("a parcel that is cut", "hardware", parcel=packed(outer=lambda data: data[:-1]))
    yield case(
        "a parcel with a byte too many", "hardware", parcel=packed(lambda data: data + b"\0")
    )
    yield case(
        "a parcel that ends inside a hash", "hardware", parcel=packed(lambda data: data[:-1])
    )
    yield case("bytes after a parcel", "hardware", parcel=packed(outer=lambda d: d + d[-4:]))
    yield case("a parcel nested deeply", "hardware", parcel=zlib.compress(b"\x91" * 10**5))
    yield case("a parcel with an unknown key", "hardware", parcel=packed(swap(b"parts", b"other")))
    huge = packed(statement=bytes(4 << 20))
    yield case("a parcel too large", "hardware", parcel=huge)
    yield case(
        "one part named too often",
        "hardware",
        parcel=lambda whole: packed()(plain(log(1 << 16, 65)(whole))),
    )


def log():
    no, a, key = "log", WITNESSES["a"].verifier.vkey, tlog.LOG.verifier.vkey
    yield case("an ML-DSA cosignature", None, times={"a": NOW, "b": NOW})
    for name, index in {"the log's": 0, "an Ed25519": 1, "an ML-DSA": 2}.items():

        def spoiled(lines, index=index):
            return [
                line._replace(value=flip(20)(line.value)) if n == index else line
                for n, line in enumerate(lines)
            ]

        yield case(f"{name} signature is bad", no, times=dict.fromkeys("abd", NOW), lines=spoiled)
    for time, check in {-86400: None, -86401: no, 300: None, 301: no}.items():
        yield case(
            f"a cosignature {time} seconds from now", check, times={"a": NOW, "d": NOW + time}
        )
    yield case("a cosignature after 2^63", no, times={"a": NOW, "b": NOW, "d": 1 << 63})
    yield case("a line twice", no, lines=lambda lines: [*lines, lines[1]])
    for name, (extra, check) in {
        "an unknown witness": ("— x AAAAAAA=\n", None),
        "a line with no signature": ("— x AAAAAA==\n", no),
        "a name with a plus": ("— x+ AAAAAAA=\n", no),
        "a control character": ("— x\1 AAAAAAA=\n", no),
        "base64 that is not canonical": ("— x AAAAAAB=\n", no),
        "no last newline": ("— x AAAAAAA=", no),
        "too many lines": ("".join(f"— x{n} AAAAAAA=\n" for n in range(98)), no),
        "too many bytes": (f"— x {'A' * (256 << 10)}\n", no),
    }.items():
        yield case(
            f"a note with {name}", check, proof=lambda proof, extra=extra: proof + extra.encode()
        )
    yield case("a proof of version 2", no, proof=swap(b"@v1", b"@v2"))
    yield case("a proof without an index", no, proof=swap(b"index", b"other"))
    yield case("an extra line", None, proof=swap(b"index", b"extra AAAA\nindex"))
    yield case("a bad extra line", no, proof=swap(b"index", b"extra A\nindex"))
    yield case("a padded index", no, proof=swap(b"index ", b"index 0"))
    yield case("another origin", no, checkpoint=swap(b"log.", b"other."))
    yield case("an extension line", None, checkpoint=lambda text: text + b"more\n")
    yield case("an empty line", no, checkpoint=lambda text: text + b"\nmore\n")
    yield case("an earlier entry", no, index=0)
    yield case("a manifest that is not in the log", no, manifest=lambda entry: entry + b" ")
    yield case("a name that the roster repeats", no, listings=lambda nodes: nodes * 2)
    yield case("a roster that is not the named one", no, entry=put("roster", "0" * 64))
    yield case(
        "a tile too long", no, evidence=put("log tiles tile/0/000.p/3", lambda tile: tile + "AAAA")
    )
    for version in (1, 3):
        yield case(f"an entry of version {version}", no, entry=put("version", version))
    yield case(
        "a release of an unknown kind", None, releases=lambda known: [{"workload": "x"}, *known]
    )
    yield case("no images", no, release=put("images", []))
    halved = swap(b'"source_commit":""', rb'"source_commit":"\ud800"')
    yield case("half of a surrogate pair", no, entries=lambda usual: [halved(usual[0])])
    yield case("an image of another kind", no, release=put("workload", "dstack"))
    yield case(
        "the later of two releases",
        None,
        releases=lambda r: [r[0] | {"expires": 1}, r[0] | {"name": "s", "expires": NOW + 99}],
    )
    yield case(
        "token keys",
        None,
        entry=put("tokens", {"challenge": b"c", "keys": [{"spki": b"k", "not_before": 0}]}),
    )
    doubted = {"untrusted": ["publisher"]}
    yield case("no independent witness", no, **doubted)
    yield case("trust in the publisher", None, trust={"trust_publisher": True}, **doubted)
    named = {"witnesses": [WITNESSES[name].verifier.vkey for name in "abd"]}
    two = {"witnesses": named["witnesses"][:2]}
    yield case("two quorums that share none that it names", no, trust=two, **doubted)
    any_one = [*POLICY[:4], "group q any a b d", "quorum q"]
    yield case("a quorum that is no majority", no, trust=named, policy=any_one, **doubted)
    yield case("witnesses that the app names", None, trust=named, **doubted)
    yield case("too few that it names", no, trust={"witnesses": [a]}, **doubted)
    yield case(
        "a max_age over a day", no, trust=named, service=put("log max_age", 86401), **doubted
    )
    yield case("an own witness that is none", "config", service=put("log own_witnesses", ["x"]))
    yield case(
        "groups of groups",
        None,
        policy=[*POLICY[:4], "# Hm", "group x any b d", "group y all a x", "quorum y"],
    )
    other, second = (
        WITNESSES["c"].verifier.vkey,
        Signer("x", KeyType.ED25519, bytes(32)).verifier.vkey,
    )
    third = Signer("x", KeyType.ED25519_COSIGNATURE, b"x" * 32).verifier
    yield case("a bad policy comes before a bad quote", "config", policy=[], raw=flip(80))
    for line in (
        "quorum a",
        "other",
        "#\1",
        f"log {second}",
        f"witness x {a}",
        f"witness a {other}",
        f"witness x {key}",
        f"witness x {third.vkey} https://x more",
        f"witness x {Verifier('', third.kind, third.public).vkey}",
        "group x 1 a",
        "group x 1 y",
        "group x any",
        f"witness x {other.replace('c.', 'x.', 1)}",
    ):
        yield case(f"a policy with {line[:24]!r}", "config", policy=[*POLICY, line])
    for old, new in (
        ("quorum most", "quorum none"),
        ("quorum most", "quorum x"),
        ("most 2", "most 0"),
        ("most 2", "most 4"),
        (key, Verifier("x", KeyType.ED25519, bytes(31)).vkey),
    ):
        yield case(
            f"a policy with {new[:24]!r}",
            "config",
            policy=[line.replace(old, new) for line in POLICY],
        )

    def seen(*logs):
        """Each log is a string of entries: `.` is the usual one, `x` lists no release."""
        return lambda usual: [entries(each)(usual) for each in logs]

    def entries(letters):
        return lambda usual: [
            usual[0] if each == "." else to_json(put("releases", [])(json.loads(usual[0])))
            for each in letters
        ]

    long, no = {"entries": entries("." * 300)}, "consistency"
    yield case("a full tile", None, seen=seen("."), **long)
    yield case("exactly one full tile", None, seen=seen("..."), entries=entries("." * 256))
    yield case("a full tile that is missing", no, seen=seen("."), tiles={}, **long)
    yield case(
        "a bad full tile",
        no,
        seen=seen("."),
        tiles=lambda full: {path: flip(-1)(tile) for path, tile in full.items()},
        **long,
    )
    yield case("a fork under a full tile", no, seen=seen("x."), **long)
    yield case(
        "a release that was revoked and is back",
        "release",
        seen=seen(".", ".x"),
        entries=entries(".x."),
    )
    back = seen(".", ".x", ".x.")
    yield case("that release, in a head seen before", "release", seen=back, entries=entries(".x."))
    yield case("that release, in a later head", "release", seen=back, entries=entries("."))
    yield case("a roster in place of an earlier one", None, seen=seen("."), seen_roster=None)
    yield case("no roster, now or before", "node", seen=seen("."), seen_roster=None, roster=None)
    alone = "\n".join([*POLICY[:2], "quorum a"])
    weakly = {"seen_policy": alone, "seen_times": {"a": NOW}}
    yield case("the same head, stored with too few", None, seen=seen("..."), **weakly)
    yield case(
        "a later head that too few cosigned",
        no,
        seen=seen("...."),
        **weakly,
    )


GROUPS = {
    "tdx": [tdx],
    "snp": [sev_snp],
    "turin": [turin, statement, parcels, log],
    "tdx+gpu": [gpu],
    "snp+gpu": [snp_gpu],
    "dstack+backend": [backend],
    "dstack": [dstack_boot],
    "dstack+gpu": [dstack_gpu],
}
