"""`wholeprog profile`, and the manual."""

import json
import re

import numpy as np
import pytest

import wholeprog as wp
from tests.support.profiles import LARGE, SMALL, saxpy
from tests.support.toolkit import ROOT
from wholeprog import analysis

MANUAL = ROOT / "docs" / "profiling.md"


@pytest.fixture
def plan(trained, tmp_path):
    trained.image.save(tmp_path / "plan.wplan")
    return "plan.wplan"


def test_from_a_plan_file_to_every_report(cli, tmp_path):
    assert cli("build", ROOT / "examples" / "layers.py", "-o", "layers.wplan", "--profile").status == 0
    files = ("--trace", "t.json", "--html", "report é.html", "--svg", "t.svg")
    status, out, _ = cli("profile", "layers.wplan", "rate=0.5", *files)
    assert status == 0
    assert out.startswith("12 launches in ")
    assert re.search(r"\n  saxpy +12 .* 100\.0%", out)
    assert all(
        words in out for words in ("modelled", "Time by launch", "occupancy", "ridge", "Run it on the CPU")
    )
    assert all((tmp_path / name).stat().st_size for name in files[1::2])


def test_json(cli, plan, trained):
    report = json.loads(cli("profile", plan, "--json", "--top", 2, "--set", "memory_gbps=100").out)
    assert (report["launches"], report["seconds"], report["modelled"]) == (13, trained.seconds, True)
    assert (report["by_launch"]["count"], len(report["by_launch"]["rows"])) == (13, 2)
    assert report["estimate"]["ridge_point"] == pytest.approx(356)
    step = json.loads(cli("profile", plan, "--json", "--batch", "step", "--index", 1, "--top", 0).out)
    rows = {row["launch"]: row for row in step["by_launch"]["rows"]}
    assert sorted(rows) == [4, 5, 6]
    assert (rows[4]["estimate"]["bytes"], rows[4]["occupancy"]["fraction"]) == (12 * LARGE, 1)


def test_the_advice_follows_the_transfer(cli, plan):
    options = ("--set", "cpu_gbps=5", "--transfer-bytes")
    assert "Run it on the GPU" in cli("profile", plan, *options, 0).out
    assert "Run it on the CPU" in cli("profile", plan, *options, 10**9).out


def test_names_cannot_drive_the_terminal(cli, hostile):
    hostile.image.save("hostile.wplan")
    out = cli("profile", "hostile.wplan", "--set", "card=\x1b[2J").out
    assert r"\x1b[31mred" in out
    assert out.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--set", "memory_gbps"), "FIGURE=VALUE"),
        (("--set", "memory_gbps=fast"), "memory_gbps is 'fast'"),
        (("--set", "target=sm_90"), "no figure 'target'"),
        (("--lanes", "colour"), "--lanes is 'colour'"),
        (("--html", "absent/report.html"), "no folder"),
        (("--html", "plan.wplan"), "different file"),
        (("--html", "same", "--trace", "same"), "different file"),
        (("--batch", "stop"), "stop"),
        (("nothing=1",), "nothing"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(cli, plan, tmp_path, arguments, message):
    before = (tmp_path / plan).read_bytes()
    status, out, err = cli("profile", plan, *arguments)
    assert (status, out) == (1, "")
    assert message in err
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_a_report_never_replaces_an_input(cli, plan, tmp_path):
    np.save("a.npy", np.ones((64, 64), np.float32))
    for spelling in ("a.npy", "b=a.npy"):
        assert "different file" in cli("profile", plan, spelling, "--trace", "a.npy").err
    assert np.load("a.npy").all()


def test_an_image_without_timestamps_says_how_to_get_them(cli):
    wp.Plan(saxpy(SMALL)).realize("sm_86").save("plain.wplan")
    assert "--profile" in cli("profile", "plain.wplan").err


def test_the_manual_names_everything_that_is_exported():
    manual = MANUAL.read_text()
    assert [name for name in analysis.__all__ if not re.search(rf"(`|analysis\.){name}\b", manual)] == []


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", MANUAL.read_text())), {"np": np, "wp": wp})
    assert (tmp_path / "report.html").exists()
