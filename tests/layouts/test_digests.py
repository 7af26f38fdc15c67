"""The record of checked layouts, which needs nothing beside the clone."""

import pytest

from tests.layouts import digests
from wholeprog.driver import abi
from wholeprog.driver.cstruct import U32, c_struct
from wholeprog.encoding import methods
from wholeprog.encoding.bits import BitLayout
from wholeprog.encoding.targets import SM90
from wholeprog.qmd.versions import qmd_version


def unrecorded():
    ours = {name: digests.digest(layout) for name, layout in digests.layouts().items()}
    return sorted({name for name, _ in ours.items() ^ digests.recorded().items()})


def test_every_layout_is_as_it_was_when_it_was_checked():
    assert unrecorded() == [], "if these changes are right, record them: python -m tests.layouts.digests"


def test_a_wrong_bit_range_is_noticed_and_cannot_be_recorded(monkeypatch, tmp_path):
    fields = qmd_version(SM90).layout.fields
    width, height = fields["GPC_CGA_WIDTH"], fields["GPC_CGA_HEIGHT"]
    monkeypatch.setitem(fields, "GPC_CGA_WIDTH", height)
    monkeypatch.setitem(fields, "GPC_CGA_HEIGHT", width)
    wrong = methods.Method("WFI", methods.WFI.offset, BitLayout(4, SCOPE=(1, 1)))
    monkeypatch.setitem(methods.METHODS, wrong.offset, wrong)
    monkeypatch.setattr(abi, "PERF_BOOST", c_struct(abi.PERF_BOOST.name, duration=U32, flags=U32))
    expected = ["method WFI", "qmd 4", "struct NV2080_CTRL_PERF_BOOST_PARAMS"]
    assert unrecorded() == expected

    (tmp_path / "record").write_text(digests.RECORD.read_text())
    monkeypatch.setattr(digests, "RECORD", tmp_path / "record")
    assert "WFI_SCOPE is (1, 1), and the vendor's is (0, 0)" in digests.record()
    assert unrecorded() == expected


@pytest.mark.parametrize(("field", "recorded"), [("5:2", True), ("5:3", False)])
def test_a_new_method_is_recorded_if_a_header_agrees(monkeypatch, tmp_path, field, recorded):
    monkeypatch.setitem(methods.METHODS, 0x3FF0, methods.Method("MADE_UP", 0x3FF0, BitLayout(4, V=(5, 2))))
    (tmp_path / "record").write_text(digests.RECORD.read_text())
    monkeypatch.setattr(digests, "RECORD", tmp_path / "record")
    digests.record([f"#define NVCBC0_MADE_UP   0x3ff0\n#define NVCBC0_MADE_UP_V   {field}\n"])
    assert unrecorded() == ([] if recorded else ["method MADE_UP"])
