"""The .wplan file: what must always open, and what must never crash, hang or run wrongly."""

import errno
import json
import os
import pickle
import random
import zipfile
import zlib
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

import wholeprog as wp
from tests.support.images import TABLES, assert_same_tables
from tests.support.toolkit import FIXTURES
from wholeprog.image import wplan
from wholeprog.image.consistency import check_consistent
from wholeprog.image.dump import Dump
from wholeprog.image.verify import verify_image
from wholeprog.image.verify_batches import batch_problems
from wholeprog.image.wplan_extensions import EXTENSIONS, extension_fields, with_extensions
from wholeprog.image.wplan_layout import PREAMBLE, SIZES

KEPT = FIXTURES / "wplan"
WHOLE = (KEPT / "v1.sm_86.wplan").read_bytes()
VERSION_2_EXTENSIONS = {"fills", "pinned", "host reads", "inlined calls", "residency", "steps"}
HEADER_BYTES = PREAMBLE.sizeof() + SIZES.sizeof()


def opened(data):
    return wp.Image(wplan.parse_wplan(bytes(data), size_limit=1 << 22))


@pytest.mark.parametrize("name", ["v1.sm_86", "v1.sm_121"])
def test_files_of_version_1_open_whole_and_run(name):
    """These files are never rebuilt. fixtures/wplan/README.md says what they hold."""
    image = wp.Image.load(KEPT / f"{name}.wplan")
    with zipfile.ZipFile(KEPT / "v1-tables.zip") as archive:
        assert_same_tables(image, *(archive.read(f"{name}/{table}") for table in TABLES))
    assert verify_image(image) == []
    assert image.manifest.splitlines()[-1] == "6\tπ waves\tharmonics"

    x = np.linspace(-1, 1, 4 * 32, dtype=np.float32).reshape(4, 32)
    with wp.open_device("software") as device:
        _at_its_own_addresses, program = device.load(image), device.load(image)
        program.update({"x": x, "rate": 3, "row": 2})
        with pytest.raises(wp.PlanError, match="it may be 0 to 3"):
            program["row"] = 4
        program["amplitudes"] = np.array([1, 0, 0, 0], np.float32)
        program.run()
        y = np.arange(32) + 0.5 * x[0] + 0.25 * x[1] - x[0] + 3 * 3 * x[2]
        assert np.allclose(program["y"].get(), y, atol=1e-5)
        assert np.allclose(program["waves"].get(), np.sin(y + 0.75), atol=1e-4)
        assert program["records"].get().tolist() == [(1, 2.0), (3, 4.0)]
        assert str(program["halves"].dtype) == "bfloat16" and list(program) == [
            "x",
            "y",
            "waves",
            "records",
            "halves",
        ]


@pytest.mark.parametrize("name", ["v2.sm_86", "v2.sm_121"])
def test_files_of_version_2_open_whole_and_run(name, capsys):
    """tests/planning/kept_files.py has their plan."""
    image = wp.Image.load(KEPT / f"{name}.wplan")
    assert verify_image(image) == []
    assert {each["name"] for each in extension_fields(image.description)} >= VERSION_2_EXTENSIONS
    found = wp.run(image, {"n": 42})
    assert found["y"].tolist() == [[3] * 42 + [0] * 22, [6] * 42 + [0] * 22, [7] * 64]
    assert found["marks"].tolist() == [[9, 9, 9, 0], [5, 5, 0, 0], [103] * 4]
    assert capsys.readouterr().out == "tick 1\ntick 2\ntick 3\n"


def test_an_extension_from_a_newer_release_is_refused_by_name(monkeypatch):
    monkeypatch.delitem(EXTENSIONS, "fills")
    with pytest.raises(wp.FileError, match="needs the extension 'fills', which comes from a newer release"):
        wp.Image.load(KEPT / "v2.sm_86.wplan")


def test_an_image_its_layout_and_its_target_can_be_sent_to_another_process(basics, target):
    x, y = wp.Buffer("x", np.float32, (3, 8), init=2), wp.Buffer("y", np.float32, 8)
    steps = wp.repeat(3, lambda i: basics["saxpy"].launch(8, 0.5, x[i], y, grid=1, block=8))
    image = wp.Plan(steps).realize(target)
    sent, layout, its_target = pickle.loads(pickle.dumps((image, image.layout, image.target)))
    assert (layout, its_target, json.dumps(image.target)) == (image.layout, target, f'"{target}"')
    assert bytes(sent.qmd) == bytes(image.qmd)
    assert wp.run(sent)["y"].tolist() == [3] * 8


def test_a_path_that_no_file_can_have_is_refused():
    with pytest.raises(wp.PlanError, match="NUL"):
        opened(WHOLE).save("a\0b")


def test_a_million_launches_make_a_small_file(basics, tmp_path):
    x, y = wp.Buffer("x", np.float32, (1000, 256)), wp.Buffer("y", np.float32, 256)

    def saved_bytes(steps):
        def step(i):
            branches = (
                basics["saxpy"].launch(256, 0.5, x[row], y, grid=1, block=256) for row in (i % 1000, 7)
            )
            return wp.concurrent(branches)

        image = wp.Plan(
            wp.repeat(steps, step), wp.batch("ten steps", range(20)).repeat(steps // 10, 20)
        ).realize("sm_86")
        image.save(tmp_path / "run.wplan")
        return (tmp_path / "run.wplan").stat().st_size

    assert saved_bytes(500_000) < saved_bytes(5000) + 100 < 4096


def test_every_truncation_is_refused():
    for length in range(len(WHOLE)):
        with pytest.raises(wp.PlanError, match="truncated" if length else "empty"):
            opened(WHOLE[:length])


def test_a_flip_in_any_byte_is_refused():
    for position in range(len(WHOLE)):
        damaged = bytearray(WHOLE)
        damaged[position] ^= 1 << position % 8
        with pytest.raises(wp.PlanError, match=r"damaged|truncated|not a \.wplan"):
            opened(damaged)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (WHOLE[:8] + b"\3" + WHOLE[9:], "version 3 of the format, and this wholeprog reads up to version 2"),
        (WHOLE + b"\n", "damaged"),
        (WHOLE.replace(b"\r\n", b"\n"), r"not a \.wplan file"),
        (
            (FIXTURES / "kernels" / "basics.sm_86.cubin").read_bytes(),
            r"not a \.wplan file: it starts with b'\\x7fELF",
        ),
    ],
    ids=["newer", "appended to", "sent as text", "a cubin"],
)
def test_other_files_are_refused_by_name(tmp_path, data, message):
    (tmp_path / "odd.wplan").write_bytes(data)
    with pytest.raises(wp.PlanError, match=rf"odd\.wplan: .*{message}"):
        wp.Image.load(tmp_path / "odd.wplan")


def test_a_missing_file_a_folder_and_too_large_tables_are_refused(tmp_path):
    for path, message in ((tmp_path / "absent", "No such file"), (tmp_path, "Is a directory")):
        with pytest.raises(wp.PlanError, match=message):
            wp.Image.load(path)
    with pytest.raises(wp.PlanError, match="the limit is 1,000"):
        wp.Image.load(KEPT / "v1.sm_86.wplan", size_limit=1000)


def fuzz(seed, rounds):
    """Change the description and give it a good checksum, so that the parser itself is what is tested."""
    rng, outcomes = random.Random(seed), set()
    sizes = SIZES.parse(WHOLE[PREAMBLE.sizeof() :])
    original, contents = (
        zlib.decompress(WHOLE[HEADER_BYTES:][: sizes.packed]),
        WHOLE[HEADER_BYTES + sizes.packed :],
    )
    code = bytes(opened(WHOLE).program[:2048])
    first = original.index(code) + len(code)
    structure = [
        at
        for at in range(len(original))
        if (at < first - len(code) or at > first) and any(original[max(at - 3, 0) : at + 1])
    ]
    for _ in range(rounds):
        unpacked = bytearray(original)
        for at in rng.sample(structure[:60] + structure[-1500:], rng.randint(1, 2)):
            unpacked[at : at + 1] = rng.choice(
                [bytes([unpacked[at] ^ 1 << rng.randrange(8)]), b"\0", b"\xff" * 9 + b"\1", b"\x7f"]
            )
        packed = zlib.compress(unpacked, 1)
        body = (
            SIZES.build({"packed": len(packed), "unpacked": len(unpacked), "contents": len(contents)})
            + packed
            + contents
        )
        try:
            image = opened(PREAMBLE.build({"version": 1, "digest": wplan.digest(1, [body])}) + body)
            assert len(image.manifest.splitlines()) >= image.launch_count
            with wp.open_device("software") as device:
                device.load(image)
            outcomes.add("loaded")
        except wp.Error:
            outcomes.add("refused")
    assert outcomes == {"loaded", "refused"}


def test_a_malformed_description_is_refused_or_loads():
    fuzz(seed=0, rounds=150)


@pytest.mark.long
def test_many_more_malformed_descriptions():
    fuzz(seed=1, rounds=4000)


def fuzz_extensions(seed, rounds, folder, cli):
    """Whatever opens must also be safe to verify, inspect, load and feed."""
    rng, outcomes = random.Random(seed), set()
    descriptions = [wp.Image.load(KEPT / f"v2.{target}.wplan").description for target in ("sm_86", "sm_121")]
    originals = [(each, extension_fields(each)) for each in descriptions]
    for _ in range(rounds):
        description, stored = rng.choice(originals)
        (chosen,) = rng.choices(stored, [len(each["data"]) for each in stored])
        data, at = bytearray(chosen["data"]), rng.randrange(len(chosen["data"]))
        data[at : at + 1] = rng.choice(
            [bytes([data[at] ^ 1 << rng.randrange(8)]), b"\0", b"\xff" * 9 + b"\1", b"\x7f"]
        )
        try:
            with wplan._refusing_malformed("it"):
                changed = with_extensions(
                    description, [SimpleNamespace(name=chosen["name"], data=bytes(data))]
                )
                check_consistent(changed)
        except wp.Error:
            outcomes.add("refused")
            continue
        outcomes.add("opened")
        image = wp.Image(changed)
        list(batch_problems(Dump(image)))
        image.save(folder / "changed.wplan")
        assert cli("inspect", folder / "changed.wplan", "--launch", "0:", "--batch", "0").status == 0
        with wp.open_device("software") as device, suppress(wp.Error):
            program = device.load(image)
            program["n"] = 42
            program.submit()
    assert outcomes == {"opened", "refused"}


def test_a_malformed_extension_is_refused_or_harmless(tmp_path, cli):
    fuzz_extensions(0, 20, tmp_path, cli)


@pytest.mark.long
def test_many_more_malformed_extensions(tmp_path, cli):
    fuzz_extensions(1, 600, tmp_path, cli)


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    path = tmp_path / "plan.wplan"
    path.write_bytes(b"the old file")

    def full_disk(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(wp.PlanError, match="No space left"):
        opened(WHOLE).save(path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"the old file"]
