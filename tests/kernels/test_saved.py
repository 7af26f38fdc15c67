import json
import os
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import wholeprog as wp
from tests.support.catalog import Case, Out, checking_device
from tests.support.catalog.cases import case_for
from tests.support.catalog.contract import launches_of, rebuilt
from tests.support.toolkit import FIXTURES, ROOT
from wholeprog import kernels
from wholeprog.encoding.targets import SM121
from wholeprog.kernels import variants

STORED = FIXTURES / "catalog" / "kernels-1.zip"  # never rewritten: archives of this version must always open
# The first release saved these too: layer norm, products and attention, whose source has changed since.
STORED_LAYERS = FIXTURES / "catalog" / "kernels-1-layers.zip"
RELEASED_LAUNCHES = FIXTURES / "catalog" / "launches-1.jsonl"

RELEASED_CALLS = [
    ("fill", "f4", (4100,), "sm_121"),
    ("fill", "f4", (4100,), "sm_86"),
    ("layer_norm", "f4", (37, 72), "sm_86"),
    ("matmul", "f4", (136, 72, 40), "sm_86"),
    ("matmul", "f2", (136, 72, 40), "sm_86"),
    ("matvec", "f4", (300, 1032), "sm_86"),
    ("attention", "f4", (2, 37, 300, 64), "sm_86"),
    ("attention", "f4", (4, 1, 1300, 64), "sm_86"),
]
RELEASED_KERNELS_ALONE = f"""
import sys
sys.modules["cuda"] = None
import wholeprog as wp
from tests.support.catalog.cases import case_for
from wholeprog import kernels

assert [len(kernels.load_compiled(path)) for path in sys.argv[2:]] == [1, 7]
for number, (operation, dtype, shape, target) in enumerate({RELEASED_CALLS}):
    operands, options, *_ = case_for(operation, dtype, shape).bound()
    wp.Plan(getattr(kernels, operation)(*operands,
    **options)).realize(target).save(f"{{sys.argv[1]}}/{{number}}.wplan")
"""

WITHOUT_A_COMPILER = """
import sys
sys.modules["cuda"] = None
import numpy as np
import wholeprog as wp
from wholeprog import kernels
from wholeprog.encoding.targets import SM121

kernels.load_compiled(sys.argv[1])
x, out = wp.Buffer("x", np.float32, 100, init=np.arange(-50, 50)), wp.Buffer("out", np.float32, 100)
plan = wp.Plan(kernels.relu(x, out))
plan.realize("sm_121").save(sys.argv[2])
for attempt in (lambda: plan.realize("sm_86"), lambda: kernels.silu(x, out)):
    try:
        attempt()
    except wp.PlanError as error:
        print(error)
"""


@pytest.fixture(autouse=True)
def nothing_loaded(monkeypatch):
    monkeypatch.setattr(variants, "_saved_cubins", {})
    monkeypatch.setattr(variants, "_earlier_cubins", {})
    monkeypatch.setattr(variants, "_kernels", {})


@pytest.fixture
def archive(tmp_path):
    path = tmp_path / "relu.zip"
    kernels.save_compiled(path, kernels.entries("relu"), targets=["sm_121"], dtypes=[np.float32])
    return path


def test_saved_entries_need_no_compiler_and_no_cache(archive, tmp_path):
    environment = os.environ | {"WHOLEPROG_CACHE": str(tmp_path / "empty")}
    command = [sys.executable, "-c", WITHOUT_A_COMPILER, archive, tmp_path / "relu.wplan"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.count("is not among the loaded kernels") == 2
    result = wp.run(wp.Image.load(tmp_path / "relu.wplan"))
    np.testing.assert_array_equal(result["out"], np.arange(-50, 50).clip(0))


def test_saved_code_gives_the_same_image_and_other_targets_compile(archive):
    x, out = (wp.Buffer(name, np.float32, 100) for name in ("x", "out"))
    compiled = wp.Plan(kernels.relu(x, out))
    assert len(kernels.load_compiled(archive)) == 2
    loaded = wp.Plan(kernels.relu(x, out))
    for target in ("sm_121", "sm_86"):
        assert loaded.realize(target).program == compiled.realize(target).program


def test_a_schedule_saves_just_its_catalog_kernels_and_the_bytes_repeat(tmp_path):
    x, out = (wp.Buffer(name, np.float32, (2, 100)) for name in ("x", "out"))
    own = wp.compile("__global__ void own() {}")["own"].launch(grid=1, block=1)
    schedule = wp.concurrent([own, wp.repeat(2, lambda i: kernels.fill(x[i]) + kernels.relu(x[i], out[i]))])
    for name in ("first", "second"):
        assert kernels.save_compiled(tmp_path / name, schedule) == [
            "fill<float, 4>",
            "map<float, Activate<1>, 4>",
        ]
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


def test_what_the_first_release_saved_serves_with_no_compiler(tmp_path):
    environment = os.environ | {"WHOLEPROG_CACHE": str(tmp_path / "empty")}
    command = [sys.executable, "-c", RELEASED_KERNELS_ALONE, tmp_path, STORED, STORED_LAYERS]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"PlanWarning: (\w+)", done.stderr) == ["normalize", "attention_tiled"]
    for number, (*call, target) in enumerate(RELEASED_CALLS):
        with checking_device(target) as device:
            case_for(*call).verify_image(wp.Image.load(tmp_path / f"{number}.wplan"), device)


def test_a_compiler_corrects_what_the_first_release_saved(one_device):
    assert "normalize<float, true, 32, true, 4>" in kernels.load_compiled(STORED_LAYERS)
    x = np.full((1, 200), 40000.1, np.float32)
    Case(x, Out(x.dtype, np.zeros(x.shape))).verify(kernels.layer_norm, one_device)


def test_released_calls_make_the_launches_that_saved_kernels_were_compiled_for():
    calls = list(map(json.loads, RELEASED_LAUNCHES.read_text().splitlines()))
    assert len(calls) > 300
    for call in calls:
        options = {name: rebuilt(value) for name, value in call["options"].items()}
        launches = launches_of(call["call"], map(rebuilt, call["operands"]), options)
        assert sorted(launches, key=repr) == sorted(call["launches"], key=repr), call


def edited(archive, old, new):
    with zipfile.ZipFile(archive) as source:
        members = {name: source.read(name) for name in source.namelist()}
    members["index.json"] = members["index.json"].replace(old, new)
    with zipfile.ZipFile(archive, "w") as target:
        for name, contents in members.items():
            target.writestr(name, contents)
    return archive


def test_kernels_of_an_unknown_file_are_left_out(archive):
    with pytest.warns(wp.PlanWarning, match="2 kernels .* from another release"):
        assert kernels.load_compiled(edited(archive, b"elementwise.cu", b"../gone.cu")) == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"version": 1', b'"version": 9', "has version 9"),
        (b".cubin", b".gone", "it lacks"),
        (b"[", b"", "cannot read"),
    ],
)
def test_a_damaged_index_is_refused(archive, old, new, message):
    with pytest.raises(wp.PlanError, match=message):
        kernels.load_compiled(edited(archive, old, new))


def test_damaged_bytes_are_refused_or_harmless(archive):
    data = archive.read_bytes()
    expected = {
        variant: variant.cubin(SM121) for variant in kernels.entries("relu")[0].variants(np.dtype("f4"))
    }
    for at in range(0, len(data), 23):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :]):
            archive.write_bytes(damaged)
            try:
                kernels.load_compiled(archive)
            except wp.PlanError:
                continue
            assert all(
                [*variants._saved_cubins[variant].values()] == [cubin] for variant, cubin in expected.items()
            )


def test_saving_nothing_is_refused(tmp_path):
    with pytest.raises(wp.PlanError, match="nothing to save"):
        kernels.save_compiled(tmp_path / "none.zip", kernels.entries("relu"), dtypes=[np.int32])
    with pytest.raises(wp.PlanError, match="a schedule, or entries"):
        kernels.save_compiled(tmp_path / "none.zip", ["relu"])
