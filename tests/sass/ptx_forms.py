"""PTX's instructions with their modifiers, as patterns for the sweep.

`<a|b|>` stands for each choice in turn. Most combinations are not PTX, and ptxas says which. An operand is
`$` and a letter, or `=` and a letter for a result, and `*N` after it makes a vector:

    c h r l q p   8, 16, 32, 64 or 128 bits, or a predicate
    x y           as wide as the last type in the mnemonic, or as the first
    w             twice as wide as the last
    v             an x, or as many as `.v2`, `.v4`, `.v8` or `.x2` say
"""

INTEGER = "<u16|s16|u32|s32|u64|s64>"
BITS = "<b16|b32|b64>"
FLOAT = "<f32|f64>"
HALF = "<f16|f16x2|bf16|bf16x2>"
ROUND = "<|.rn|.rz|.rm|.rp>"
FTZ, SAT = "<|.ftz>", "<|.sat>"
COMPARE = "<eq|ne|lt|le|gt|ge|equ|ltu|geu|num|nan>"
SCOPE = "<cta|cluster|gpu|sys>"
SHARED = "shared::<cta|cluster>"
SIZED = "<.u8|.s8|.u16|.s16|.b32|.b64|.v2.b32|.v4.b32|.v2.b64|.v4.b64|.v8.b32|.b128>"
WIDE = "<.b32|.v4.b32|.v8.b32>"
EVICT = "<|.L1::evict_first|.L1::evict_last|.L1::evict_unchanged|.L1::no_allocate>"
NUMBER = "<u8|s8|u16|s16|u32|s32|u64|s64|f16|bf16|f32|f64>"
ATOMIC = "<add|min|max|inc|dec|and|or|xor|exch>"
ATOMIC_TYPE = "<b32|u32|s32|b64|u64|s64|f32|f64|b128>"
NARROW = "<e4m3|e5m2|e3m2|e2m3|e2m1>"
LANDS = "mbarrier::complete_tx::bytes"
HINTED = ("", ""), (".L2::cache_hint", ", $l")
VIDEO = "<u32|s32>.<u32|s32>.<u32|s32>"
SPECIAL = (
    "<tid.x|ntid.y|laneid|warpid|nwarpid|ctaid.z|nctaid.x|smid|nsmid|lanemask_eq|lanemask_le|lanemask_lt"
    "|lanemask_ge|lanemask_gt|clock|clock_hi|globaltimer_lo|globaltimer_hi|total_smem_size|aggr_smem_size"
    "|dynamic_smem_size|reserved_smem_offset_begin|reserved_smem_offset_end|reserved_smem_offset_cap"
    "|reserved_smem_offset_0|envreg1|envreg2|envreg3|clusterid.x|nclusterid.y|cluster_ctaid.x|cluster_ctaid.z"
    "|cluster_nctaid.y|cluster_ctarank|cluster_nctarank|pm0|pm7>"
)

ARITHMETIC = f"""
<add|sub|min|max|div|rem>.{INTEGER} =x, $x, $x
<add|sub|min|max><|.sat|.relu>.<s32|u32|u16x2|s16x2|u8x4|s8x4> =r, $r, $r
<mul|mul24>.<lo|hi>.{INTEGER} =x, $x, $x
mul.wide.{INTEGER} =w, $x, $x
<mad|mad24>.<lo|hi>{SAT}.{INTEGER} =x, $x, $x, $x
mad.wide.{INTEGER} =w, $x, $x, $w
<add|sub>.cc.<u32|u64> =x, $x, $x; <addc|subc><|.cc>.<u32|u64> =x, $x, $x
mad.<lo|hi>.cc.<u32|s64> =x, $x, $x, $x; madc.<lo|hi>.<u32|s64> =x, $x, $x, $x
sad.{INTEGER} =x, $x, $x, $x
<abs|neg>.{INTEGER} =x, $x
<popc|clz>.{BITS} =r, $x
bfind<|.shiftamt>.{INTEGER} =r, $x
fns.b32 =r, $r, $r, $r
<brev|not|cnot>.{BITS} =x, $x
bfe.{INTEGER} =x, $x, $r, $r
bfi.{BITS} =x, $x, $x, $r, $r
<szext|bmsk>.<clamp|wrap>.<u32|s32|b32> =r, $r, $r
<dp4a|dp2a.lo|dp2a.hi>.<u32|s32>.<u32|s32> =r, $r, $r, $r
clmad.<lo|hi>.u64 =l, $l, $l, $l
<and|or|xor>.<pred|b16|b32|b64> =x, $x, $x
lop3.b32 =r, $r, $r, $r, 0x96
lop3.<or|and>.b32 =r|=p, $r, $r, $r, 0x96, $p
shf.<l|r>.<clamp|wrap>.b32 =r, $r, $r, $r
<shl|shr>.<b16|b32|b64|s16|s32|s64> =x, $x, $r
prmt.b32<|.f4e|.b4e|.rc8|.ecl|.ecr|.rc16> =r, $r, $r, $r
<add|sub|mul>{ROUND}{FTZ}{SAT}.<f32|f64|f32x2|f16|f16x2|bf16|bf16x2> =x, $x, $x
fma{ROUND}{FTZ}<|.sat|.relu>.<f32|f64|f32x2|f16|f16x2|bf16|bf16x2> =x, $x, $x, $x
fma.rn.oob<|.relu>.{HALF} =x, $x, $x, $x
<add|sub>{ROUND}{SAT}.f32.<f16|bf16> =r, $h, $r
fma{ROUND}{SAT}.f32.<f16|bf16> =r, $h, $h, $r
div<.approx|.full|.rn|.rz|.rm|.rp>{FTZ}.{FLOAT} =x, $x, $x
<rcp|sqrt|rsqrt><.approx|.rn|.rz|.rm|.rp>{FTZ}.{FLOAT} =x, $x
<sin|cos|lg2|ex2|tanh>.approx{FTZ}.<f32|f16|f16x2|bf16|bf16x2> =x, $x
<abs|neg>{FTZ}.<f32|f64|f16|f16x2|bf16|bf16x2> =x, $x
<min|max>{FTZ}<|.NaN><|.xorsign.abs>.<f32|f64|f16|f16x2|bf16|bf16x2> =x, $x, $x
<min|max>{FTZ}<|.NaN><|.abs>.f32 =r, $r, $r, $r
copysign.{FLOAT} =x, $x, $x
testp.<finite|infinite|number|notanumber|normal|subnormal>.{FLOAT} =p, $x
setp.{COMPARE}{FTZ}.<u16|s32|u64|s64|f32|f64|f16|bf16> =p, $x, $x
setp.<lt|ne>.<and|or|xor>.<s32|u64|f32|f64|f16x2|bf16x2> =p|=p, $x, $x, $p
set.<lt|neu>{FTZ}.<u16|u32|f32|f16|f16x2|bf16x2>.<s32|u64|f32|f64|f16|f16x2|bf16|bf16x2> =y, $x, $x
selp.{BITS} =x, $x, $x, $p
slct{FTZ}.{BITS}.<s32|f32> =y, $y, $y, $r
<vadd|vsub|vabsdiff|vmin|vmax>.<u32.u32.u32|s32.s32.s32>{SAT}<|.add|.max> =r, $r.b1, $r.h1, $r
<vshl|vshr>.<u32|s32>.<u32|s32>.u32{SAT}.<clamp|wrap> =r, $r, $r
vmad.{VIDEO}{SAT}<|.shr7> =r, $r.h0, $r.b2, $r
<vadd|vsub|vavrg|vabsdiff|vmin|vmax><2|4>.<u32.u32.u32|s32.s32.s32><|.sat|.add> =r, $r, $r, $r
vset<2|4>.<u32.u32|s32.s32>.<lt|eq><|.add> =r, $r, $r, $r
"""

CONVERSIONS = f"""
cvt<|.rn|.rz|.rp|.rni|.rzi|.rmi>{FTZ}{SAT}.{NUMBER}.{NUMBER} =y, $x
cvt.<rn|rz|rna><|.relu><|.satfinite>.<f16|bf16|tf32>.f32 =y, $r
cvt.<rn|rz|rp><|.satfinite><|.relu>.<f16x2|bf16x2|e4m3x2|e5m2x2|e2m1x2|e2m3x2|e3m2x2|ue8m0x2>.f32 =y, $r, $r
cvt.<rn|rz|rp><|.satfinite><|.relu>.<e4m3x2|e5m2x2|e2m1x2|e2m3x2|e3m2x2|ue8m0x2>.<f16x2|bf16x2> =y, $r
cvt.rn<|.relu>.<f16x2|bf16x2>.<e4m3x2|e5m2x2|e2m1x2|e2m3x2|e3m2x2|ue8m0x2> =r, $x
cvt.pack.sat.<u16|s16>.s32 =r, $r, $r
cvt.pack.sat.<u2|s2|u4|s4|u8|s8>.s32.b32 =r, $r, $r, $r
"""

MEMORY = f"""
ld<|.global|.global.nc><|.ca|.cg|.cs|.lu|.cv>{SIZED} =v, [$l]
ld<|.global|.global.nc>{EVICT}<|.L2::evict_first|.L2::evict_last><|.L2::128B>{WIDE} =v, [$l+64]
ld<|.global|.global.nc>.L2::cache_hint<|.L2::64B|.L2::256B>{SIZED} =v, [$l], $l
ld.<relaxed|acquire>.{SCOPE}<|.global>{WIDE} =v, [$l]
ld.<volatile|mmio.relaxed.sys><|.global>{SIZED} =v, [$l]
ld.global.v4.b64 {{<=l|_>, <=l|_>, <=l|_>, =l}}, [$l]
ld.global.v8.b32 {{=r, <=r|_>, <=r|_>, =r, <=r|_>, _, =r, <=r|_>}}, [$l]
st.global.v4.b64 [$l], {{<$l|_>, <$l|_>, <$l|_>, $l}}
st.global.v8.b32 [$l], {{$r, <$r|_>, <$r|_>, $r, <$r|_>, _, $r, <$r|_>}}
ld.<shared::cta|shared::cluster|local|const>{SIZED} =v, [$r+16]
ldu.global{SIZED} =v, [$l]
st<|.global><|.wb|.cg|.cs|.wt>{SIZED} [$l], $v
st<|.global>{EVICT}<|.L2::evict_first|.L2::evict_last>{WIDE} [$l+64], $v
st<|.global>.L2::cache_hint{SIZED} [$l], $v, $l
st.<relaxed|release>.{SCOPE}<|.global>{WIDE} [$l], $v
st.<volatile|mmio.relaxed.sys><|.global>{SIZED} [$l], $v
st.<shared::cta|shared::cluster|local>{SIZED} [$r+16], $v
<ld.acquire|ld.relaxed>.<cta|cluster>.{SHARED}.b32 =r, [$r]
st.bulk<|.weak>.shared::cta [$r], <$l|256>, 0
st.async.<release|mmio.release>.<gpu|sys>.global.<b32|b64> [$l], $x
red.async.<release|mmio.release>.<gpu|sys>.global.add.<u32|u64> [$l], $x
<prefetch|prefetchu><|.global|.local>.<L1|L2|L2::evict_last|L2::evict_normal> [$l]
prefetch<|.const|.param>.tensormap [$l]
<applypriority.global.L2::evict_normal|discard.global.L2> [$l], 128
createpolicy.fractional.L2::<evict_last|evict_first|evict_normal><|.L2::evict_first>.b64 =l, <0.5|$r>
createpolicy.range.L2::evict_last<|.L2::evict_first>.b64 =l, [$l], $r, $r
createpolicy.cvt.L2.b64 =l, $l
isspacep.<global|shared::cta|shared::cluster|local|const|param> =p, $l
cvta<|.to>.<global|shared::cta|shared::cluster|local|const|param>.u64 =l, $l
mapa<.u64|.shared::cluster.u32|.shared::cluster.u64> =x, $x, $r
getctarank<.u64|.shared::cluster.u32> =r, $x
atom<|.global>.{ATOMIC}.{ATOMIC_TYPE} =x, [$l], $x
atom.{SHARED}.{ATOMIC}.{ATOMIC_TYPE} =x, [$r], $x
atom<|.global>.cas.<b16|b32|b64|b128> =x, [$l], $x, $x
atom.{SHARED}.cas.<b16|b32|b64|b128> =x, [$r], $x, $x
atom.<relaxed|acquire|release|acq_rel>.{SCOPE}<|.global>.add.u32 =r, [$l], $r
atom<|.global>.<add|min|max><|.noftz><|.v2|.v4|.v8>.<f32|f16|f16x2|bf16|bf16x2> =v, [$l], $v
atom.{SHARED}.add.noftz.{HALF} =x, [$r], $x
atom<|.global>.<add|exch>.L2::cache_hint.<b32|u32|f32|u64> =x, [$l], $x, $l
red<|.global>.{ATOMIC}.{ATOMIC_TYPE} [$l], $x
red.{SHARED}.{ATOMIC}.{ATOMIC_TYPE} [$r], $x
red<|.global>.<add|min|max><|.noftz><|.v2|.v4|.v8>.<f32|f16|f16x2|bf16|bf16x2> [$l], $v
red<|.global>.add.L2::cache_hint.<u32|f32|u64> [$l], $x, $l
alloca.u64 =l, $l, 16
stacksave.u64 =l
"""

COPIES = f"""
cp.async.<ca|cg>.shared.global<|.L2::128B> [$r<|+64>], [$l<|+64>], <4|8|16><|, $r|, $p>
cp.async.<ca|cg>.shared.global.L2::cache_hint<|.L2::256B> [$r<|+64>], [$l<|+64>], <4|16><|, $r|, $p>, $l
cp.async.<commit_group|wait_all|wait_group 1>
cp.async.mbarrier.arrive<|.noinc>.shared.b64 [$r]
cp.async.bulk.<commit_group|wait_group 0|wait_group.read 1>
cp.async.bulk.shared::cluster.shared::cta.{LANDS} [$r], [$r], $r, [$r]
cp.async.bulk.shared::cluster.global.{LANDS}.multicast::cluster [$r], [$l], $r, [$r], $h
cp.async.bulk.global.shared::cta.bulk_group.cp_mask [$l], [$r], $r, $h
cp.reduce.async.bulk.shared::cluster.shared::cta.{LANDS}.{ATOMIC}.{ATOMIC_TYPE} [$r], [$r], $r, [$r]
cp.reduce.async.bulk.global.shared::cta.bulk_group.{ATOMIC}.{ATOMIC_TYPE} [$l], [$r], $r
cp.reduce.async.bulk.global.shared::cta.bulk_group.<add.noftz|min|max>.<f16|bf16> [$l], [$r], $r
cp.reduce.async.bulk.tensor.2d.global.shared::cta.{ATOMIC}.bulk_group [$l, $r*2], [$r]
cp.async.bulk.tensor.2d.shared::cluster.global.{LANDS}.multicast::cluster [$r], [$l, $r*2], [$r], $h
cp.async.bulk.tensor.2d.shared::cta.global.tile::gather4.{LANDS} [$r], [$l, $r*5], [$r]
cp.async.bulk.tensor.4d.shared::cta.global.im2col.{LANDS} [$r], [$l, $r*4], [$r], $h*2
cp.async.bulk.tensor.4d.global.shared::cta.im2col_no_offs.bulk_group [$l, $r*4], [$r]
st.async.shared::cluster.{LANDS}<.b32|.b64|.v2.b32|.v4.b32|.v2.b64> [$r<|+16>], $v, [$r]
red.async.relaxed.cluster.shared::cluster.{LANDS}.{ATOMIC}.{ATOMIC_TYPE} [$r], $x, [$r]
tensormap.replace.tile.<global_address|rank>.<global|shared::cta>.b1024.<b32|b64> [$l], $x
tensormap.replace.tile.<box_dim|global_dim|global_stride|element_stride>.global.b1024.<b32|b64> [$l], 1, $x
tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.{SCOPE}.sync.aligned [$l], [$r], 128
""" + "".join(
    f"""
cp.async.bulk.{SHARED}.global.{LANDS}{hint} [$r], [$l], $r, [$r]{policy}
cp.async.bulk.global.shared::cta.bulk_group{hint} [$l], [$r], $r{policy}
cp.reduce.async.bulk.global.shared::cta.bulk_group{hint}.add.f32 [$l], [$r], $r{policy}
cp.async.bulk.prefetch.L2.global{hint} [$l], $r{policy}
cp.async.bulk.tensor.{rank}d.{SHARED}.global.{LANDS}{hint} [$r], [$l, $r*{rank}], [$r]{policy}
cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group{hint} [$l, $r*{rank}], [$r]{policy}
cp.reduce.async.bulk.tensor.{rank}d.global.shared::cta.add.bulk_group{hint} [$l, $r*{rank}], [$r]{policy}
cp.async.bulk.prefetch.tensor.{rank}d.L2.global{hint} [$l, $r*{rank}]{policy}
"""
    for hint, policy in HINTED
    for rank in range(1, 6)
)

SYNCHRONIZATION = f"""
<bar|barrier>.<sync|arrive> <1|$r>, <64|$r>
<bar|barrier>.red.<popc.u32|and.pred|or.pred> =x, <1|$r>, $p
bar.warp.sync $r
barrier.cluster.<arrive|arrive.relaxed|wait><|.aligned>
membar.<cta|gl|sys|proxy.alias>
fence.<sc|acq_rel|acquire|release>.{SCOPE}
fence.<acquire.sync_restrict::shared::cluster|release.sync_restrict::shared::cta>.cluster
fence.mbarrier_init.release.cluster
fence.proxy.<alias|async|async.global|async.shared::cta|async.shared::cluster>
fence.proxy.tensormap::generic.release.{SCOPE}
fence.proxy.tensormap::generic.acquire.{SCOPE} [$l], 128
mbarrier.init.shared.b64 [$r], $r
mbarrier.init.b64 [$l], $r
mbarrier.inval.shared.b64 [$r]
mbarrier.<expect_tx|complete_tx>.relaxed.<cta|cluster>.{SHARED}.b64 [$r], $r
mbarrier.<arrive|arrive_drop><|.expect_tx|.noComplete><|.release.cluster>.{SHARED}.b64 <=l|_>, [$r]<|, $r>
mbarrier.<arrive|arrive_drop>.b64 =l, [$l]
mbarrier.<test_wait|try_wait><|.acquire.cluster|.relaxed.cta>.shared.b64 =p, [$r], $l<|, $r>
mbarrier.<test_wait|try_wait>.parity.shared.b64 =p, [$r], $r<|, $r>
mbarrier.pending_count.b64 =r, $l
shfl.sync.<up|down|bfly|idx>.b32 =r|=p, $r, <$r|1>, <$r|31>, <$r|-1>
vote.sync.<all.pred|any.pred|uni.pred|ballot.b32> =x, $p, <$r|-1>
match.any.sync.<b32|b64> =r, $x, <$r|-1>
match.all.sync.<b32|b64> =r|=p, $x, <$r|-1>
redux.sync.<add|min|max|and|or|xor>.<u32|s32|b32|f32> =r, $r, <$r|-1>
activemask.b32 =r
elect.sync =r|=p, <$r|-1>
griddepcontrol.<launch_dependents|wait>
setmaxnreg.<inc.sync.aligned.u32 96|dec.sync.aligned.u32 40>
clusterlaunchcontrol.try_cancel.async.shared::cta.{LANDS}<|.multicast::cluster::all>.b128 [$r], [$r]
clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 =p, $q
clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {{=r, =r, =r, _}}, $q
nanosleep.u32 <$r|100>
<trap|brkpt|pmevent 1|pmevent.mask 3>
mov.u32 =r, %{SPECIAL}
mov.u64 =l, %<clock64|globaltimer|gridid|current_graph_exec|pm0_64>
mov.pred =p, %is_explicit_cluster
"""

FRAGMENTS = "=r*4, $r*<2, $r*1|4, $r*2>, $r*4"
SCALES = "$r, {<0|2|$h>, <0|1>}, $r, {0, <0|3|$h>}"
MATRICES = f"""
<ldmatrix|stmatrix>.sync.aligned.<m8n8|m16n8>.<x1|x2|x4><|.trans>.shared.<b16|b8> <=v, [$r]|[$r], $v>
ldmatrix.sync.aligned.m8n16.<x1|x2|x4>.shared.b8x16.<b6x16_p32|b4x16_p64> =v, [$r]
ldmatrix.sync.aligned.m16n16.<x1|x2>.trans.shared.<b8|b8x16.b6x16_p32|b8x16.b4x16_p64> =r*<2|4>, [$r]
movmatrix.sync.aligned.m8n8.trans.b16 =r, $r
mma.sync.aligned.m16n8<k4|k8|k16>.row.col.f32.<f16.f16|bf16.bf16|tf32.tf32>.f32 {FRAGMENTS}
mma.sync.aligned.m16n8<k8|k16>.row.col.f16.f16.f16.f16 =r*2, $r*<2, $r*1|4, $r*2>, $r*2
mma.sync.aligned.m8n8k4.<row|col>.<row|col>.f32.f16.f16.f32 =r*8, $r*2, $r*2, $r*8
mma.sync.aligned.m8n8k4.row.col{ROUND}.f64.f64.f64.f64 =l*2, $l*1, $l*1, $l*2
mma.sync.aligned.m16n8<k4|k8|k16>.row.col.f64.f64.f64.f64 =l*4, $l*<2, $l*1|4, $l*2|8, $l*4>, $l*4
mma.sync.aligned.m8n8<k16|k32>.row.col<|.satfinite>.s32.<u8.s8|s4.u4>.s32 =r*2, $r*1, $r*1, $r*2
mma.sync.aligned.m16n8<k16|k32|k64>.row.col<|.satfinite>.s32.<u8.s8|s4.u4>.s32 {FRAGMENTS}
mma.sync.aligned.m16n8<k128|k256>.row.col.s32.b1.b1.s32.<xor|and>.popc {FRAGMENTS}
mma.sync.aligned.m16n8<k16|k32>.row.col<|.kind::f8f6f4>.f32.{NARROW}.{NARROW}.f32 {FRAGMENTS}
mma.sync.aligned.m16n8k32.row.col<|.kind::f8f6f4>.f16.{NARROW}.e4m3.f16 =r*2, $r*4, $r*2, $r*2
mma.<sp|sp::ordered_metadata>.sync.aligned.m16n8<k8|k16|k32|k64>.row.col\
.f32.<f16.f16|tf32.tf32|e4m3.e5m2>.f32 \
=r*4, $r*<2, $r*2|4, $r*4>, $r*4, $r, <0|1>
mma.sp.sync.aligned.m16n8<k32|k64|k128>.row.col.s32.<u8.s8|s4.u4>.s32 =r*4, $r*<2, $r*2|4, $r*4>, $r*4, $r, 0
mma.sync.aligned.m16n8k32.row.col.kind::mxf8f6f4.block_scale.f32.{NARROW}.{NARROW}.f32.ue8m0 \
=r*4, $r*4, $r*2, $r*4, $r, {{1, 1}}, $r, {{3, 2}}
mma.sync.aligned.m16n8<k32|k64>.row.col.kind::<mxf8f6f4|mxf4|mxf4nvf4>.block_scale.scale_vec::<1X|2X|4X>\
.f32.e2m1.e2m1.f32.<ue8m0|ue4m3> =r*4, $r*4, $r*2, $r*4, {SCALES}
mma.sp::ordered_metadata.sync.aligned.m16n8<k64|k128>.row.col.kind::<mxf8f6f4|mxf4|mxf4nvf4>.block_scale\
.scale_vec::<1X|2X|4X>.f32.e2m1.e2m1.f32.<ue8m0|ue4m3> \
=r*4, $r*4, $r*4, $r*4, $r, 0, $r, {{0, 1}}, $r, {{0, 2}}
wmma.load.<a|b>.sync.aligned.<row|col>.m16n16k16<|.global|.shared>.f16 =r*8, [$l], $r
wmma.store.d.sync.aligned.<row|col>.m16n16k16<|.global|.shared>.f32 [$l], $r*8, $r
"""

TEXTURES = """
tex.2d.v4.f32.f32 =r*4, [$l, $r*2]
tld4.r.2d.v4.f32.f32 =r*4, [$l, $r*2]
txq.width.b32 =r, [$l]
suld.b.2d.b32.trap =r*1, [$l, $r*2]
sust.b.2d.b32.trap [$l, $r*2], $r*1
"""

FAMILIES = {
    "arithmetic": ARITHMETIC,
    "conversions": CONVERSIONS,
    "memory": MEMORY,
    "copies": COPIES,
    "synchronization": SYNCHRONIZATION,
    "matrices": MATRICES,
    "textures": TEXTURES,
}
