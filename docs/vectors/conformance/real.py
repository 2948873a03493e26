"""Real evidence. The cases name files of ../shared/data/attestation, and copy none of them."""

JULY, LAST_JULY = 1782864000, 1751328000  # The first of July, in 2026 and in 2025.
FLOOR = {"boot_loader": 0, "tee": 0, "snp": 0, "microcode": 0}
POLICY = {"snp_floor": dict.fromkeys(("Milan", "Genoa", "Turin"), FLOOR)}


def file(name, read, index=0):
    return {"file": name, "read": read} | ({"index": index} if index else {})


def case(name, check, **changes):
    """Each keyword is a path, with `__` between its keys. `flip` is a path and an offset."""
    flips = [changes.pop("flip")] if "flip" in changes else []
    edits = [{"path": path.split("__"), "set": value} for path, value in changes.items()]
    edits += [{"path": path.split(), "flip": at} for path, at in flips]
    return {"name": name, "check": check, "edits": edits}


def tdx():
    def quote(name, collateral="b0c06f_2026-06-29"):
        raw = file(name, "hex") if name.endswith("hex") else file(f"tdx/quote_{name}.bin", "bytes")
        stapled = file(f"tdx/collateral_{collateral}.json", "text")
        return {"platform": "tdx", "raw": raw, "collateral": stapled}

    no, other, outdated = "hardware", "90c06f_2026-06-29", quote("v4_outofdate")
    return {"quote": quote("v4_uptodate"), "policy": {}, "now": JULY}, [
        case("version 4", None),
        case("version 5", None, quote=quote("v5_uptodate", other)),
        case("a SecretVM", None, quote=quote("secretvm/tdx_gpu_quote.hex")),
        case("a year before", None, quote=quote("v4_uptodate", "b0c06f_2025-06-19"), now=LAST_JULY),
        case("out of date", no, quote=outdated),
        case("out of date, and admitted", None, quote=outdated, policy__tdx_statuses=["OutOfDate"]),
        case("below every level", no, quote=quote("v5_no_tcb_level", other)),
        case("another platform's collateral", no, quote=quote("v4_uptodate", other)),
        case("too early", no, now=JULY - 3 * 86400),
        case("too late", no, now=JULY + 29 * 86400),
        case("a changed register", no, flip=("quote raw", 184)),
    ]


def snp():
    def signers(product):
        chain = f"snp/ask_ark_{product}.pem"
        return {"ask": file(chain, "pem"), "ark": file(chain, "pem", 1)}

    def quote(report, vcek, product="genoa"):
        return {
            "platform": "snp",
            "raw": file(f"snp/{report}_report.bin", "bytes"),
            "vcek": file(f"snp/{vcek}", "pem" if vcek.endswith("pem") else "bytes"),
            **signers(product),
            "crl": file("snp/genoa_crl_2025.pem", "pem"),
        }

    no, good = "hardware", ("genoa_c", "genoa_c_vcek.pem")
    return {"quote": quote(*good), "policy": POLICY, "now": LAST_JULY}, [
        case("a Genoa", None),
        case("an expired list", no, now=JULY),
        case("a higher floor", no, policy__snp_floor__Genoa__snp=255),
        case("another chip's report", no, quote=quote("genoa_a", good[1])),
        case("another product's root", no, quote=quote(*good, "milan")),
        case("a VLEK", no, quote=quote("vlek", "vlek.der", "milan")),
        case("a changed launch digest", no, flip=("quote raw", 144)),
    ]


def nvidia():
    def answer(name):
        return file(f"nvidia/nras_{name}_response.json", "bytes")

    def nonce(name):
        return file(f"nvidia/nras_{name}_request.json", "nonce")

    no, issued = "gpu", 1782699180
    token = {"response": answer("pass_1gpu"), "chains": file("nvidia/jwks_2026-06-29.json", "x5c")}
    return {"token": token, "nonce": nonce("pass_1gpu"), "now": issued}, [
        case("one GPU", None),
        case("eight GPUs", None, token__response=answer("pass_8gpu"), nonce=nonce("pass_8gpu")),
        case("another nonce", no, nonce=nonce("pass_8gpu")),
        case("too early", no, now=issued - 61),
        case("too late", no, now=issued + 3600),
        case("a negative verdict", no, token__response=answer("fail_nonce")),
        case("an unknown key", no, token__response=answer("claims3")),
    ]


SUITES = {"Intel": tdx, "AMD": snp, "NVIDIA": nvidia}
