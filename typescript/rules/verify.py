"""What the verifier needs: records, vendors' pins and layouts, and the protocol's constants."""

import re
from typing import Any, get_args

from rules._values import pick
from underseal._state import history
from underseal_core import errors
from underseal_core.attestation import nvidia, pki, snp, snp_report, tdx
from underseal_core.ohttp import hpke
from underseal_core.protocol import challenge, constants, evidence, fork, manifest, parcel, service
from underseal_core.tlog import keys, note, proof, text, tiles
from underseal_core.verify import node, twins, witnesses
from underseal_core.workload import KINDS
from underseal_core.workload.dstack import events, images
from underseal_core.workload.secretvm import measure

RECORDS = {
    "Service": service.Service,
    "Parcel": parcel.Parcel,
    "Quote": evidence.Quote,
    "Statement": evidence.Statement,
    "Entry": manifest.Entry,
    "Outline": manifest.Outline,
    "Roster": manifest.Roster,
    "Remembered": history._Remembered,
    "Fork": fork.Fork,
    "Twins": twins.Twins,
    "DstackEvent": events.Event,
    "DstackEvents": events.Events,
    "NrasResponse": nvidia._Response,
    "NrasOverall": nvidia._Overall,
    "NrasHeader": nvidia._Header,
    "NrasClaims": dict[str, Any],
    "Collateral": tdx.Collateral,
}

_COMPOSE = bytes(range(32))  # Stands for a release's digest, of which some events are a prefix.


def _expected(event: events.Event) -> dict[str, object]:
    if event.payload and _COMPOSE.startswith(event.payload):
        return {"name": event.name, "compose": len(event.payload)}
    return {"name": event.name, "payload": event.payload}


def _product(family: int, model: int) -> str | None:
    try:
        return snp_report._product(family, model)
    except errors.FormatError:
        return None


FILES = {
    "protocol": {
        **{name: value for name, value in vars(constants).items() if name.isupper()},
        "Code": {code.name: code.value for code in constants.Code},
        "CHECKS": get_args(errors.Check),
        **pick(manifest, "MAX_ROSTER"),
        **pick(evidence, "_STATEMENT_LABEL"),
        **pick(node, "MAX_EVIDENCE_AGE _REMOTE"),
    },
    "challenge": {
        **pick(challenge, "NONCE_SIZE VERSION"),
        "PATH": challenge._HEAD.path,
        "KEY_CONFIG": challenge.KEY.config.encode(),
    },
    "hpke": {
        **pick(hpke, "P256 X25519 XWING"),
        "PUBLIC_KEY_SIZES": {kem_id: kem.public_key_size for kem_id, kem in hpke.KEMS.items()},
        "KDFS": list(hpke.KDFS),
        "AEADS": list(hpke.AEADS),
    },
    "tlog": {
        **pick(witnesses, "CLOCK_SKEW LONGEST_MAX_AGE PUBLIC"),
        **pick(note, "MAX_SIZE MAX_SIGNATURES KEY_ID_SIZE"),
        **pick(text, "_MAX_PATH"),
        **pick(tiles, "WIDTH"),
        **pick(keys, "_PUBLIC_SIZE"),
        "KeyType": {kind.name: kind.value for kind in keys.KeyType},
        "PROOF_HEADER": proof._HEADER.decode(),
    },
    "twins": pick(twins, "SLACK DRIFT MAX_DISAGREEMENT"),
    "workload": {
        "KINDS": {
            name: {
                "title": kind.title,
                "platforms": [image.__struct_config__.tag for image in kind.images],
                "operator_could": kind.operator_could,
            }
            for name, kind in KINDS.items()
        },
        "BACKEND_KIND": manifest.Backend.workload,
        **pick(images, "OLDEST"),
        "GPU_EVENT": events.GPU,
        "COMPOSE_EVENT": events.COMPOSE,
        "EVENT_TYPE": events._TYPE,
        "EXPECTED_EVENTS": [_expected(event) for event in events.expected(_COMPOSE.hex())],
        **pick(events, "KEY_PROVIDER"),
        **pick(measure, "MAX_VCPUS _PAGE _NORMAL _VMSA _ZERO _SECRETS _CPUID _VMSA_GPA"),
        **pick(measure, "_RESET_VECTOR _TABLE _CMDLINE _INITRD _KERNEL"),
        # The bytes that are not zero in the registers of a vCPU which starts at address 0.
        "RESET_STATE": [(run.start(), run[0]) for run in re.finditer(b"[^\0]+", measure._vmsa(0))],
    },
    "pki": pick(pki, "MAX_CERTIFICATE"),
    "tdx": pick(tdx, "MAX_QUOTE MAX_COLLATERAL"),
    "snp": {
        **pick(snp, "MAX_CRL ARKS CHIP_ID_OID TCB_OIDS MIGRATION DEBUG"),
        **pick(snp_report, "PRODUCTS SIZE SIGNED VERSIONS FIELDS TCB_LAYOUT"),
        # By the processor's family and the high half of its model.
        "PROCESSORS": {
            f"{family}/{high}": product
            for family in range(256)
            for high in range(16)
            if (product := _product(family, high << 4))
        },
    },
    "nvidia": pick(nvidia, "ISSUER SUBJECT ROOT_KEY CLOCK_SKEW REQUIRED"),
}
