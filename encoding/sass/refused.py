"""Opcodes that are known but left out, so that a refusal can name them. Each has its bits 0-8."""

# fmt: off
REFUSED: dict[str, dict[str, tuple[int, ...]]] = {
    "textures": {
        "TEX": (0x160, 0x161, 0x162), "TLD4": (0x163, 0x164, 0x165), "TLD": (0x166, 0x167, 0x168),
        "TMML": (0x169, 0x16A, 0x16B), "TXD": (0x16C, 0x16D, 0x16E), "TXQ": (0x16F, 0x170, 0x171),
        "FOOTPRINT": (0x172, 0x173, 0x174), "CCTLT": (0x191,),
    },
    "surfaces": {
        "SUATOM": (0x193, 0x194, 0x195, 0x196), "SULD": (0x197, 0x198, 0x199, 0x19A),
        "SUST": (0x19B, 0x19C, 0x19D, 0x19E), "SURED": (0x19F, 0x1A0), "SUQUERY": (0x1B3,),
    },
    "Hopper's warpgroup matrices": {
        "WARPGROUP": (0x1C5,), "WARPGROUPSET": (0x15E,),
        "HGMMA": (0x1F0,), "IGMMA": (0x1F1,), "BGMMA": (0x1F2,), "QGMMA": (0x1F3,),
    },
    "graphics": {
        "AL2P": (0x120,), "ALD": (0x121,), "AST": (0x122,), "ISBERD": (0x123,), "OUT": (0x124,),
        "PIXLD": (0x125,), "IPA": (0x126,), "ISBEWR": (0x127,), "KILL": (0x15B,),
        "LDTRAM": (0x1AD,), "FSWZADD": (0x022,),
    },
}
# fmt: on
