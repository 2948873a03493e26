"""From a dstack image's files to the rows of a release."""

import base64
import json

import cbor2
import pytest
from msgspec.structs import replace

from support.compose import COMMIT, REGISTRY, dstack_row, node_compose
from support.data import data_json
from support.dstack_image import CMDLINE, OLD_MRTD, REGISTERS, image_files, listed
from underseal_core.errors import ConfigError
from underseal_core.node_file.dstack import registry
from underseal_core.node_file.release import recompute, release_of
from underseal_net.monitor.registries import read_registries
from underseal_publisher.compose import dstack_image as os_image

NODE = node_compose(provider="dstack")
ROWS = dstack_row("0.6.9"), dstack_row("0.6.10"), dstack_row("0.6.10", "large"), dstack_row("0.6.1")


def checked(os_image_hash, files):
    return os_image.checked(os_image_hash, files.__getitem__)


def row(shape="small", **registers):
    return checked(*image_files()).row(shape, json.dumps(REGISTERS | registers).encode(), "mr.json")


def release(rows=ROWS, **choices):
    return release_of(NODE, "file", rows, name="a", source_commit=COMMIT, expires=1, **choices)


def test_a_row_has_the_images_version_and_the_shapes_registers():
    assert (row().version, row().os_image_hash) == ("0.6.5", image_files()[0])
    assert {name: getattr(row(), name) for name in REGISTERS} == REGISTERS
    assert row(mrtd=OLD_MRTD).mrtd == OLD_MRTD


def test_the_registers_of_a_real_quote_follow_from_its_images_measurements():
    answer = data_json("attestation/dstack/getquote_kms.json")
    quote, vm = bytes.fromhex(answer["quote"]), json.loads(answer["vm_config"])
    sums, cbor = (
        base64.b64decode(vm["tdx_measurement"][key]) for key in ("checksum_file", "measurement")
    )
    # It is a pre-release: no version is tied to it, and it has only its command line's digest.
    files = {"sha256sum.txt": sums, "measurement.tdx.cbor": cbor, "metadata.json": b"{}"}
    with pytest.raises(ConfigError, match=r"metadata\.json is not the file"):
        checked(vm["os_image_hash"], files)
    real = cbor2.loads(cbor)
    image = checked(*image_files(kernel=real["image"], measurement={"tdvf": real["tdvf"]}))
    assert quote[184:232].hex() in image.mrtds
    assert quote[424:472].hex() == image.rtmr1


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"metadata": {"is_dev": True}}, "for development"),
        ({"metadata": {"is_dev": None}}, "is_dev"),
        ({"metadata": {"version": "0.6.3"}}, "no finished release from 0.6.4 on"),
        ({"metadata": {"version": "0.7.0-rc1"}}, "no finished release"),
        ({"metadata": {"cmdline": "quiet"}}, "different command lines"),
        ({"kernel": {"cmdline": CMDLINE.replace("auto=0", "auto=01")}}, "without systemd.gpt_auto"),
        ({"kernel": {"cmdline": CMDLINE.replace("ls=no", "ls=yes")}}, "without systemd.import"),
        ({"kernel": {"kernel_header_normalized": False}}, "not normalized"),
        ({"measurement": {"version": 3}}, "cbor is malformed.*version"),
    ],
)
def test_an_unsafe_image_is_refused(change, reason):
    with pytest.raises(ConfigError, match=reason):
        checked(*image_files(**change))


@pytest.mark.parametrize("name", ["sha256sum.txt", "metadata.json", "measurement.tdx.cbor"])
def test_each_file_must_be_the_published_one(name):
    os_image_hash, files = image_files()
    with pytest.raises(ConfigError, match=f"{name} is not"):
        checked(os_image_hash, files | {name: files[name] + b" "})


@pytest.mark.parametrize("name", ["metadata.json", "measurement.tdx.cbor"])
@pytest.mark.parametrize("data", [b"", b"\xff", b"[" * 9999, b"\x81" * 9999])
def test_a_malformed_file_is_named(name, data):
    with pytest.raises(ConfigError, match=f"{name} is malformed"):
        checked(*listed(image_files()[1] | {name: data}))


@pytest.mark.parametrize("register", ["mrtd", "rtmr1", "rtmr2"])
def test_the_measurements_of_another_image_are_refused(register):
    with pytest.raises(ConfigError, match=f"mr.json: its {register} is not that of dstack 0.6.5"):
        row(**{register: "0" * 96})


def test_a_shape_needs_a_plain_name():
    with pytest.raises(ConfigError, match="no space"):
        row("my shape")


def test_a_registry_is_read_as_users_save_it(tmp_path):
    path = tmp_path / "dstack.json"
    path.write_bytes(b"\xef\xbb\xbf" + registry.dump(ROWS).replace(b"\n", b"\r\n"))
    assert read_registries(path) == list(ROWS)
    path.write_text(json.dumps(REGISTERS))
    with pytest.raises(ConfigError, match="dstack-registry` writes one"):
        read_registries(path)


def test_a_release_takes_the_newest_version_in_every_shape_unless_told():
    assert release([*REGISTRY, *ROWS]).images == ROWS[1:3]
    assert release(templates=["large"]).images == ROWS[2:3]
    assert release(versions=["0.6.9"]).images == ROWS[:1]


@pytest.mark.parametrize(
    ("choices", "reason"),
    [
        ({"rows": REGISTRY}, "no dstack image"),
        ({"rows": ROWS[3:]}, "dstack 0.6.1 is no finished release"),
        ({"versions": ["0.6.9", "0.6.1"]}, "dstack 0.6.1 is no finished release"),
        ({"versions": ["0.7.0"]}, "version '0.7.0'; it has 0.6.1, "),
        ({"templates": ["huge"]}, "shape 'huge'; it has large, small"),
    ],
)
def test_a_release_needs_a_recent_image(choices, reason):
    with pytest.raises(ConfigError, match=reason):
        release(**choices)


def test_a_monitor_may_give_the_shapes_other_names():
    recompute(NODE, "file", [replace(row, shape="mine") for row in ROWS], release())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"images": (replace(ROWS[0], rtmr0="0" * 96),)}, "not in the registry"),
        ({"images": (replace(ROWS[3], version="0.6.9"),)}, "not in the registry"),
        ({"images": ROWS[3:]}, "no finished release"),
        ({"images": REGISTRY[:1], "workload": "secretvm"}, "`workload` does not follow"),
        ({"gpu": True}, "`gpu` does not follow"),
    ],
)
def test_a_logged_release_that_does_not_follow_is_refused(change, reason):
    with pytest.raises(ConfigError, match=reason):
        recompute(NODE, "file", [*REGISTRY, *ROWS], replace(release(), **change))
