"""Every form of PTX compiles to words that decode and run, but for those that docs/sass.md lists."""

from pathlib import Path

import nvidia
import pytest

from tests.sass.ptx_forms import FAMILIES
from tests.sass.sweep import compiled_forms, cubin_of, failures, library_forms
from tests.support.nvdisasm import code_sections
from tests.support.toolkit import MAIN_TARGETS
from wholeprog.regions import find_hazards

pytestmark = pytest.mark.long

COUNTERS = {("does not run", "CS2R")}
IM2COL = {("does not run", "UTMALDG"), ("does not run", "UTMASTG")}
TEXTURES = {("does not decode", opcode) for opcode in ("SULD", "SUST", "TEX", "TLD4", "TXQ")}
KNOWN = {
    ("sm_86", "synchronization"): COUNTERS,
    ("sm_86", "textures"): TEXTURES,
    ("sm_121", "arithmetic"): {("does not run", "HFMA2")},
    ("sm_121", "copies"): IM2COL,
    ("sm_121", "synchronization"): COUNTERS,
    ("sm_121", "textures"): TEXTURES,
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_only_the_known_opcodes_fail(target, family):
    forms = compiled_forms(family, target)
    assert len(forms) >= (5 if family == "textures" else 70)
    assert set(failures(forms, target)[1]) == KNOWN.get((target, family), set())


@pytest.mark.parametrize("family", ["copies", "synchronization", "matrices"])
def test_the_compilers_schedules_have_no_hazards(family):
    kernels = code_sections(cubin_of(family, "sm_121")).values()
    assert [str(hazard) for code in kernels for hazard in find_hazards(code, "sm_121")] == []


@pytest.mark.parametrize("target", ["sm_86", "sm_120"])
def test_cublas_has_no_form_that_fails(target):
    found = [path for root in nvidia.__path__ for path in Path(root).glob("cu13/lib/libcublasLt.so*")]
    if not found:
        pytest.skip("needs nvidia-cublas")
    words, forms = library_forms(found[0], target)
    assert words > 100_000 and failures(forms, target)[1] == {}
