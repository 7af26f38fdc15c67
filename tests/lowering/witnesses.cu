// Each kernel makes ptxas emit, for sm_121, a form that lowered code uses and that ptxas seldom chooses.
// They are compiled and never run. `a`, `b`, `c` and `x` differ between threads; `n`, `m` and `w` are uniform.
typedef unsigned u32;
typedef unsigned long long u64;

#define T threadIdx.x
#define WITNESS(name, ...)                                                   \
    __global__ void name(u32* p, u64* q, u32 n, u32 m, u64 w, float g) {     \
        u32 a = p[T], b = p[T + 1], c = p[T + 2];                            \
        u64 x = q[T];                                                        \
        __VA_ARGS__;                                                         \
    }

// Some PTX that makes %0 of %1 to %4.
#define PTX(name, text)                                                                     \
    __device__ __forceinline__ u32 name(u32 a, u32 b, u32 c = 0, u32 d = 0) {               \
        u32 result;                                                                         \
        asm volatile("{" text "}" : "=r"(result) : "r"(a), "r"(b), "r"(c), "r"(d));         \
        return result;                                                                      \
    }
PTX(add_with_carry, ".reg .u32 t; add.cc.u32 t, %1, %2; addc.u32 %0, %3, %4;")
PTX(add_with_carries, ".reg .u32 t; add.cc.u32 t, %1, %2; addc.cc.u32 t, t, %3; addc.u32 %0, t, %4;")
PTX(multiply_with_carry, ".reg .u32 t; add.cc.u32 t, %1, %2; madc.lo.u32 %0, %1, %2, %3;")
PTX(saturating_add, "add.sat.s32 %0, %1, %2;")
PTX(fma_of_pairs, "fma.rn.bf16x2 %0, %1, %2, %3;")
PTX(shared_add, "atom.shared.add.u32 %0, [%1], %2;")

WITNESS(atomg, p[T] = atomicAdd(p + a, b))
WITNESS(atoms_by_register, p[T] = shared_add(a, b))
WITNESS(bpt, if (a) __trap())
WITNESS(nanosleep, __nanosleep(a); __nanosleep(100))
WITNESS(ffma_uniform, p[T] = __float_as_uint(fmaf(__uint_as_float(a), __uint_as_float(b), g)))
WITNESS(hfma2_immediate_b, p[T] = fma_of_pairs(a, 0x3f803f80, b))
WITNESS(hfma2_immediate_c, p[T] = fma_of_pairs(a, b, 0x3f803f80))
WITNESS(i2f_uniform, p[T] = a + (__uint2float_rd((float)(short)n > g) > g))
WITNESS(iadd3_x_uniform, p[T] = a + add_with_carry(b, blockIdx.y, m, a))
WITNESS(iadd3_x_immediate, p[T] = a + add_with_carries(b, c, a, 56))
WITNESS(imad_hi_uniform, q[T] = ((u64)a * b + w) >> 32)
WITNESS(imad_wide_uniform, q[T] = (u64)a * b + w)
WITNESS(imad_x, p[T] = multiply_with_carry(a, b, c))
WITNESS(imad_x_uniform, p[T] = multiply_with_carry(a, b, n))
WITNESS(lea_hi_uniform, q[T] = x + (short)m / 2)
WITNESS(lea_x_immediate, p[T] = add_with_carry(a, b, c << 9, 7))
WITNESS(lea_hi_x_immediate, p[T] = add_with_carry(a, b, c >> 7, 5))
WITNESS(lea_hi_x_sx32, p[T] = add_with_carry(a, b, (int)a >> 31, c))
WITNESS(lea_hi_x_sx32_uniform, p[T] = add_with_carry(a, b, (int)a >> 31, n))
WITNESS(plop3_signs, q[T] = x + saturating_add(0, add_with_carry(w, n, (int)w >> 31, x)))
WITNESS(sel_uniform, p[T] = a + c + (x < (int)c ? n : c))
WITNESS(shf_immediate_c, p[T] = __funnelshift_l(a, 0xfffffffe, b))
WITNESS(ubrev, q[T] = x + __brev(n))
WITNESS(uimad_immediate_c, p[T + (((int)(n * m + 7) ^ (int)(a << 3)) < 0)] = 1)
WITNESS(ulea_hi_x_sx32, p[T + add_with_carry(n, blockIdx.x, (int)n >> 31, w)] = 1)
WITNESS(uprmt, p[T] = a + __byte_perm(n, n, 0x9910))
