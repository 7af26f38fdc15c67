import hashlib
import os
import subprocess
import sys

import pytest

from tests.planning.goldens import cases, golden_path
from tests.support.golden_text import golden_text, read_golden, tables_from
from tests.support.images import assert_same_tables, tables_of
from tests.support.toolkit import ROOT
from wholeprog.image.verify import verify_image


@pytest.mark.parametrize("name", cases("sm_86"))
def test_tables_are_byte_exact(name, target):
    plan, options = cases(target)[name]
    image = plan.realize(target, **options)
    assert_same_tables(image, *read_golden(golden_path(target, name)))
    assert verify_image(image) == []
    assert tables_of(plan.realize(target, image.layout, options.get("dispatch"))) == tables_of(image)


def test_the_text_of_a_golden_accounts_for_every_byte(target):
    plan, options = cases(target)["spilled"]
    image = plan.realize(target, **options)
    assert tables_from(golden_text(image)) == tables_of(image)


def test_a_mismatch_is_reported_by_field():
    image = cases("sm_86")["affine"][0].realize("sm_86")
    program, qmd, pushbuffer, gpfifo = map(bytearray, tables_of(image))
    qmd[2 * 256 + 0x51] += 1
    program[int(image.parameter_addresses[1]) - image.layout.program_base + 0x169] += 4
    pushbuffer[604 + 20] = 0x10
    with pytest.raises(pytest.fail.Exception) as failure:
        assert_same_tables(image, program, qmd, pushbuffer, gpfifo)
    lines = str(failure.value).splitlines()[1:]
    assert len(lines) == 3
    assert "launch 1 (saxpy) bank 0: argument 2" in lines[0] and "(x + 0x800) -> " in lines[0]
    assert "launch 2 (saxpy) QMD: REGISTER_COUNT_V" in lines[1]
    assert "batch 0: word 156: INVALIDATE_SHADER_CACHES 0x1010" in lines[2]


def test_another_process_saves_the_same_file(tmp_path):
    script = "import sys; from tests.planning.goldens import cases\n"
    script += "cases('sm_86')['nested'][0].realize('sm_86').save(sys.argv[1])"
    digests = set()
    for seed in "12":
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", script, tmp_path / seed], check=True, cwd=ROOT, env=environment)
        digests.add(hashlib.sha256((tmp_path / seed).read_bytes()).digest())
    assert len(digests) == 1
