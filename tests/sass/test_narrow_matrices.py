"""Block-scaled products, narrow matrices and masked accesses, against PTX's and CuTe's layouts."""

import ml_dtypes
import numpy as np
import pytest

import wholeprog as wp
from wholeprog.simulator.jit.tiering import HOT

FORMATS = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
    "ue4m3": ml_dtypes.float8_e4m3fn,
}
LANES = np.arange(32)


def run_warp(body, words, results, shared=b"\0", blocks=1):
    """Each lane has its row of `words` in i0, i1..., and gives o0, o1... `tile` holds the shared bytes."""
    loads = "".join(f"ld.global.b32 i{at}, [p+{4 * at}];" for at in range(words.shape[1]))
    stores = "".join(f"st.global.b32 [q+{4 * at}], o{at};" for at in range(results))
    source = f""".version 9.0
    .target sm_121a
    .address_size 64
    .visible .entry warp(.param .u64 words, .param .u64 out, .param .u64 memory) {{
        .shared .align 16 .b8 tile[512];
        .reg .b64 p, q, m, low, high; .reg .b32 lane, row, i<{words.shape[1]}>, o<{results}>;
        mov.u32 lane, %tid.x; mov.u32 row, tile; mad.lo.u32 row, lane, 16, row;
        ld.param.u64 p, [words]; mad.wide.u32 p, lane, {4 * words.shape[1]}, p;
        ld.param.u64 q, [out]; mad.wide.u32 q, lane, {4 * results}, q;
        ld.param.u64 m, [memory]; mad.wide.u32 m, lane, 16, m;
        ld.global.v2.b64 {{low, high}}, [m]; st.shared.v2.b64 [row], {{low, high}}; bar.sync 0;
        {loads} {body}; {stores}
        bar.sync 0; ld.shared.v2.b64 {{low, high}}, [row]; st.global.v2.b64 [m], {{low, high}};
    }}"""
    buffers = (
        wp.Buffer("words", np.uint32, words.shape, init=words),
        wp.Buffer("out", np.uint32, (32, results)),
        wp.Buffer("memory", np.uint8, 512, init=np.frombuffer(shared.ljust(512, b"\0"), np.uint8)),
    )
    module = wp.load(source.encode())
    found = wp.run(
        wp.Plan(module["warp"].launch(*buffers, grid=blocks, block=32)).realize("sm_121"), check=blocks == 1
    )
    return found["out"], found["memory"]


def names(letter, first, count):
    return "{" + ", ".join(f"{letter}{first + at}" for at in range(count)) + "}"


def random_codes(rng, name, shape):
    """Bits, and the finite numbers that they stand for. Their products add exactly in f32."""
    every = np.arange(1 << ml_dtypes.finfo(FORMATS[name]).bits, dtype=np.uint8)
    values = every.view(FORMATS[name]).astype(np.float64)
    low = 0.5 if name[0] == "u" else -4
    usable = (values >= low) & (values <= (2 if name[0] == "u" else 6)) & (np.round(2 * values) == 2 * values)
    picks = rng.choice(np.flatnonzero(usable), shape)
    return every[picks], values[picks]


def fragments(codes, packed):
    """A lane's registers of a matrix whose rows are a multiple of 8: down first, and then along."""
    rows = (codes[:, ::2] | codes[:, 1::2] << 4 if packed else codes).copy().view(np.uint32)
    places = [(down, along) for along in range(0, rows.shape[1], 4) for down in range(0, len(rows), 8)]
    return np.stack([rows[down + LANES // 4, along + LANES % 4] for down, along in places], axis=1)


SCALED = [
    ("mxf4nvf4", 4, "e2m1", "e2m1", "ue4m3", (0, 1, 0, 3), False),
    *(
        pytest.param(*case, marks=pytest.mark.long)
        for case in (
            ("mxf8f6f4", 1, "e4m3", "e5m2", "ue8m0", (3, 1, 1, 2), False),
            ("mxf4", 2, "e2m1", "e2m1", "ue8m0", (2, 0, 0, 1), False),
            ("mxf8f6f4", 1, "e2m1", "e3m2", "ue8m0", (0, 0, 2, 0), False),
            ("mxf8f6f4", 1, "e2m3", "e4m3", "ue8m0", (1, 0, 3, 1), False),
            ("mxf4", 2, "e2m1", "e2m1", "ue8m0", (0, 1, 2, 2), False),
            ("mxf8f6f4", 1, "e4m3", "e2m3", "ue8m0", (2, 1, 1, 3), True),
            ("mxf4nvf4", 4, "e2m1", "e2m1", "ue4m3", (0, 0, 0, 1), True),
        )
    ),
]


@pytest.mark.parametrize(("kind", "blocks", "a_type", "b_type", "scale", "choice", "sparse"), SCALED)
def test_block_scaled_products(kind, blocks, a_type, b_type, scale, choice, sparse):
    rng, packed = np.random.default_rng(blocks), kind != "mxf8f6f4"
    k = 32 << packed << sparse
    (a_codes, a), (b_codes, b) = (
        random_codes(rng, a_type, (16, k >> sparse)),
        random_codes(rng, b_type, (8, k)),
    )
    shifts = [2 * (name == "e2m1" and not packed) for name in (a_type, b_type)]
    (sa_codes, sa), (sb_codes, sb) = (random_codes(rng, scale, (32, 4)) for _ in range(2))
    c = rng.integers(-9, 9, (32, 4)).astype(np.float32)
    words = [fragments(a_codes << shifts[0], packed), fragments(b_codes << shifts[1], packed)]
    words += [each.view(np.uint32) for each in (c, sa_codes, sb_codes)]
    if sparse:  # A keeps two of each four bytes
        kept = np.sort(rng.permuted(np.tile(np.arange(4), (16, 16, 1)), axis=2)[..., :2], axis=2)
        dense = np.zeros((16, 16, 4, 1 + packed))
        np.put_along_axis(dense, kept[..., None], a.reshape(16, 16, 2, -1), axis=2)
        a, fields = dense.reshape(16, k), kept.reshape(16, 2, 16) << 2 * np.arange(16)
        words.append(fields.sum(2).astype(np.uint32)[LANES // 4 + LANES % 2 * 8, LANES // 2 % 2][:, None])

    a_byte, a_thread, b_byte, b_thread = choice
    rows, at = np.arange(16), 6 + 2 * sparse
    of_rows = sa[rows % 8 * 4 + 2 * a_thread + rows // 8, a_byte : a_byte + blocks]
    of_columns = sb[4 * np.arange(8) + b_thread, b_byte : b_byte + blocks]
    d = (a * np.repeat(of_rows, k // blocks, 1)) @ (b * np.repeat(of_columns, k // blocks, 1)).T
    expected = c + np.stack([d[LANES // 4 + 8 * (i // 2), LANES % 4 * 2 + i % 2] for i in range(4)], axis=1)
    body = (
        f"mma{'.sp::ordered_metadata' * sparse}.sync.aligned.m16n8k{k}.row.col.kind::{kind}.block_scale"
        f".scale_vec::{blocks}X.f32.{a_type}.{b_type}.f32.{scale} {names('o', 0, 4)}, {names('i', 0, 4)}, "
        f"{names('i', 4, at - 4)}, {names('i', at, 4)}, {f'i{at + 6}, 0, ' * sparse}"
        f"i{at + 4}, {{{a_byte}, {a_thread}}}, i{at + 5}, {{{b_byte}, {b_thread}}}"
    )
    np.testing.assert_array_equal(run_warp(body, np.hstack(words), 4)[0].view(np.float32), expected)


@pytest.mark.parametrize(
    ("scales", "expected"),
    [((0, 254), 32), ((254, 254), np.inf), ((255, 127), np.nan), ((0, 127), 2.0**-122)],
)
@pytest.mark.long
def test_scales_at_the_ends_of_their_range(scales, expected):
    body = (
        "mma.sync.aligned.m16n8k32.row.col.kind::mxf8f6f4.block_scale.f32.e4m3.e4m3.f32.ue8m0 "
        "{o0, o1, o2, o3}, {i0, i0, i0, i0}, {i0, i0}, {i1, i1, i1, i1}, i2, {0, 0}, i3, {0, 0}"
    )
    words = np.tile(np.uint32([0x3838_3838, 0, *scales]), (32, 1))
    np.testing.assert_array_equal(run_warp(body, words, 4)[0].view(np.float32), np.float32(expected))


@pytest.mark.parametrize(("source", "bits"), [("b4x16_p64", 4), ("b6x16_p32", 6)])
@pytest.mark.long
def test_narrow_rows_are_widened_to_bytes(source, bits):
    rng = np.random.default_rng(bits)
    elements = rng.integers(0, 1 << bits, (4, 8, 16), np.uint8)
    stream = np.unpackbits(elements[..., None], axis=3, count=bits, bitorder="little").reshape(32, -1)
    rows = np.hstack(
        [np.packbits(stream, axis=1, bitorder="little"), np.full((32, 16 - 2 * bits), 255, np.uint8)]
    )
    body = f"ldmatrix.sync.aligned.m8n16.x4.shared.b8x16.{source} {{o0, o1, o2, o3}}, [row]"
    out, _ = run_warp(body, np.zeros((32, 1), np.uint32), 4, rows.tobytes())
    np.testing.assert_array_equal(out.T, elements.reshape(4, 128).view(np.uint32))


def cute_offsets(shape, stride):
    """A CuTe layout's offset for each index, with the first mode fastest."""
    return np.stack(np.unravel_index(np.arange(np.prod(shape)), shape, order="F"), axis=1) @ stride


@pytest.mark.long
def test_bytes_are_transposed_as_cute_says():
    """The layouts, in bytes, are those of its SM100_U8x16_LDSM_T and SM100_U8x8_STSM_T."""
    memory = np.random.default_rng(0).integers(0, 256, 512, np.uint8)
    logical = np.empty(512, np.uint8)
    logical[cute_offsets((2, 2, 4, 2), (16, 128, 32, 256))[:, None] + np.arange(16)] = memory.reshape(32, 16)
    lanes = cute_offsets((4, 8), (32, 1))[:, None]
    body = "ldmatrix.sync.aligned.m16n16.x2.trans.shared.b8 {o0, o1, o2, o3}, [row]"
    out, _ = run_warp(body, np.zeros((32, 1), np.uint32), 4, memory.tobytes())
    swapped = out.view(np.uint8).reshape(32, 2, 2, 2, 2).swapaxes(2, 3).reshape(32, 16)  # as CuTe then does
    np.testing.assert_array_equal(swapped, logical[lanes + cute_offsets((2, 2, 4), (16, 8, 128))])

    words = memory[lanes + cute_offsets((2, 2, 2), (16, 8, 128))].view(np.uint32)
    _, stored = run_warp(
        "stmatrix.sync.aligned.m16n8.x2.trans.shared.b8 [row], {i0, i1}; mov.b32 o0, 0", words, 1
    )
    np.testing.assert_array_equal(stored[:256], memory[:256])


@pytest.mark.parametrize(
    ("mask", "blocks"),
    [(0b0001_1001, 1), (0b0011_1111, 1), pytest.param(0b1100_0110, 4 * HOT, marks=pytest.mark.long)],
)
@pytest.mark.long
def test_a_wide_access_moves_only_the_words_in_its_mask(mask, blocks):
    """With many blocks, the last run in the second tier."""
    chosen = [word for word in range(8) if mask >> word & 1]
    loaded, stored = (", ".join(f"{r}{at}" if at in chosen else "_" for at in range(8)) for r in "oi")
    body = "".join(f"mov.b32 o{at}, 0;" for at in range(8))
    body += f"ld.global.v8.b32 {{{loaded}}}, [p]"
    words = np.arange(1, 257, dtype=np.uint32).reshape(32, 8)
    out, _ = run_warp(body, words, 8, blocks=blocks)
    np.testing.assert_array_equal(out, words * np.isin(np.arange(8), chosen))
    body = f"st.global.v8.b32 [q], {{{stored}}}; ret"
    np.testing.assert_array_equal(
        run_warp(body, words, 8, blocks=blocks)[0], words * np.isin(np.arange(8), chosen)
    )
