"""wp.compile and wp.load of CUDA C++: types, names, options, headers and errors."""

import pytest

from tests.support.modules import KERNELS, described
from tests.support.toolkit import MAIN_TARGETS, nvcc
from wholeprog import PlanError
from wholeprog.compiler import names
from wholeprog.dsl.module import Module, compile, load
from wholeprog.encoding.targets import SM86, SM121
from wholeprog.regions.kernel import KernelImage

TYPES = """
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#define REAL float
#define DEFINE(name, T) extern "C" __global__ void name(T value, T* out) { *out = value; }
typedef unsigned Index;
enum class Mode : short { slow, fast };
struct Pair { int a; float b; };
template <class T> struct Traits { using pointer = T*; using value = T; };

__constant__ Mode modes[3];
__device__ const double table[2][2] = {{1, 2}, {3, 4}};
__device__ Pair pair;

extern "C" __global__ void everything(REAL real, int count, Index index, __half half_, bool flag, Mode mode,
        const Mode* __restrict__ many, Pair both /* by value */, void* any, __nv_bfloat16* brain,
        float (*rows)[4], long long, Traits<signed char>::value small, float** indirect) {
    pair.b = table[index][count] + (int)modes[count];
}
DEFINE(from_macro, unsigned short)
namespace outer { namespace inner { extern "C" __global__ void nested(double x) {} } }
namespace outer { __global__ void scoped(Mode mode) {} }
namespace { __global__ void hidden(float x) {} }
__global__ void overloaded(int i) {}
__global__ void overloaded(float x, Mode mode) {}
template <class T, unsigned N>
__global__ void __launch_bounds__(64) scale(typename Traits<T>::pointer p, typename Traits<T>::value by) {
    *p *= by * N;
}
"""


@pytest.fixture(scope="module")
def module():
    return compile(TYPES, name_expressions=["scale<REAL, 2 + 2>", "&scale<Index, 1>"])


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_extern_c_kernels_have_exact_types(module, target):
    values = ["float32", "int32", "uint32", "float16", "bool", "int16"]
    assert described(module["everything"].image(target)) == [
        *((name, False) for name in values),
        *[("int16", True), (None, False), (None, True), ("bfloat16", True), ("float32", True)],
        *[("int64", False), ("int8", False), (None, True)],
    ]
    assert described(module["from_macro"].image(target)) == [("uint16", False), ("uint16", True)]
    assert described(module["nested"].image(target)) == [("float64", False)]


def test_enums_and_dependent_types_are_resolved(module):
    assert described(module["scoped"]) == [("int16", False)]
    assert described(module["overloaded(float, Mode)"]) == [("float32", False), ("int16", False)]
    assert described(module["scale<float, 4>"]) == [("float32", True), ("float32", False)]


def test_a_cubin_alone_does_not_guess_them(module):
    alone = load(module.cubin("sm_86"))
    assert described(alone["scoped"]) == [(None, False)]
    assert described(alone["scale<float, 4>"]) == [(None, None), (None, False)]


def test_parameter_names(module):
    found = [parameter.name for parameter in module["everything"].parameters]
    assert found[:9] == ["real", "count", "index", "half_", "flag", "mode", "many", "both", "any"]
    assert found[-3:] == [None, "small", "indirect"]
    assert [parameter.name for parameter in module["scale<float, 4>"].parameters] == ["p", "by"]
    assert [parameter.name for parameter in module["from_macro"].parameters] == [None, None]


def test_variables_have_dtypes_and_one_home(module):
    sections = module["everything"].image("sm_121").sections
    assert {v.name: v.dtype for s in sections for v in s.symbols} == {
        "modes": "int16",
        "table": "float64",
        "pair": None,
    }
    assert sections == module["hidden"].image("sm_121").sections
    assert module["everything"].image("sm_121") is module["everything"].image(SM121)


def test_every_spelling_finds_the_same_kernel(module):
    for spellings in [
        ["scale<REAL, 2 + 2>", "scale<REAL,2+2>", "scale<float, 4>", "&scale<float,4u>"],
        ["scale<Index, 1>", "scale<unsigned, 1>", "scale<unsigned int, 1u>"],
        ["outer::scoped", "::outer::scoped", "scoped", "_ZN5outer6scopedE4Mode"],
        ["overloaded(int)", "_Z10overloadedi"],
    ]:
        assert len({module[spelling] for spelling in spellings}) == 1
    assert len({module[name] for name in module}) == len(module) == 9
    assert "hidden" in module and "shown" not in module


def test_a_failed_look_up_says_what_there_is(module):
    with pytest.raises(PlanError, match=r"fits 2 kernels.*'overloaded\(float, Mode\)', 'overloaded\(int\)'"):
        module["overloaded"]
    with pytest.raises(PlanError, match="no kernel 'nestde'; it has 'nested', "):
        module["nestde"]
    with pytest.raises(PlanError, match="name_expressions="):
        module["scale<int, 1>"]


def test_errors_come_at_once_with_the_log():
    with pytest.raises(PlanError, match=r'source.cu\(2\): error: identifier "oops" is undefined') as caught:
        compile("__global__ void k() {\n oops; }")
    assert str(caught.value).count("is undefined") == 1
    with pytest.raises(PlanError, match="absent<int>"):
        compile("__global__ void k() {}", name_expressions=["absent<int>"])


def test_source_for_one_target_loads():
    kernel = compile('__global__ void k() { asm volatile("griddepcontrol.wait;"); }')["k"]
    assert kernel.image("sm_121").target is SM121
    with pytest.raises(PlanError, match=r"(?s)sm_86 failed.*griddepcontrol"):
        kernel.image("sm_86")


def test_a_kernel_for_one_target_is_found():
    module = compile("__global__ void all() {}\n#if __CUDA_ARCH__ == 1210\n__global__ void only() {}\n#endif")
    assert module["only"].image("sm_121").code
    with pytest.raises(PlanError, match="no kernel 'only' when it is built for sm_86"):
        module["only"].image("sm_86")


def test_an_anonymous_namespace_is_the_same_on_every_target():
    source = "#if __CUDA_ARCH__ > 900\n__global__ void first() {}\n#endif\n"
    source += "namespace { __global__ void k(__int128) {} }"
    module = compile(source)
    assert module["k"].image("sm_86").symbol != module["k"].image("sm_121").symbol
    assert module["first"] and list(module) == ["first", "k"]


def test_architecture_specific_features():
    source = '__global__ void k() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }'
    assert compile(source)["k"].image("sm_121").code
    guarded = "#ifndef __CUDA_ARCH_SPECIFIC__\n#error\n#endif\n__global__ void k() {}"
    assert compile(guarded, options=["-arch", "sm_121a"])["k"].image("sm_121").code


@pytest.mark.parametrize("options", [["-DN=5", "-O3"], ["-D", "N=5"], "-DN=5 -Xptxas -O1,-v --std=c++20"])
def test_options(options):
    source = "__global__ void k(int* x) { __shared__ volatile int s[N]; s[x[0]] = 1; x[1] = s[x[2]]; }"
    assert compile(source, options=options)["k"].image("sm_86").static_shared == 20


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"options": ["--no-such"]}, "--no-such"),
        ({"options": ["-rdc=true"]}, "relocatable"),
        ({"options": ["-arch=ampere"]}, "-arch=ampere"),
        ({"options": ["-I"]}, "needs a value"),
        ({"options": [3]}, "list of strings"),
        ({"name_expressions": 3}, "list of strings"),
        ({"stack": -1}, "stack is -1"),
    ],
)
def test_bad_options(arguments, complaint):
    with pytest.raises(PlanError, match=complaint):
        compile("__global__ void k() {}", **arguments)


C_HEADERS = "stdint inttypes limits float math stddef stdlib stdio string assert"
USES_THE_C_LIBRARY = """
struct S { char c; int64_t i; };
static_assert(offsetof(S, i) == 8 && sizeof(uintptr_t) == 8 && INT_MAX == 0x7fffffff, "");
constexpr int twice(int x) { return 2 * x; }
__constant__ float specials[] = {INFINITY, -INFINITY, NAN, (float)M_PI, (float)HUGE_VAL};
__global__ void k(uint32_t* x, uint n) { assert(n); x[0] = specials[n] * twice(n) + std::sqrt(1.0f * n); }
"""


@pytest.mark.parametrize(
    "spelling", ["#include <{}.h>\n", "#include <c{}>\n", ""], ids=["C", "C++", "implicit"]
)
def test_the_c_library_is_as_under_nvcc(spelling):
    source = "".join(spelling.format(name) for name in C_HEADERS.split()) + USES_THE_C_LIBRARY
    ours = compile("#include <cuda_runtime.h>\n#include <cuda.h>\n" + source)["k"]
    theirs = load(
        nvcc(
            "#include <cassert>\n#include <cstdint>\n" + USES_THE_C_LIBRARY,
            "sm_86",
            "--expt-relaxed-constexpr",
        )
    )["k"]

    def constants(kernel):
        return [section.contents for section in kernel.image("sm_86").sections if section.bank == 3]

    assert constants(ours) == constants(theirs) != []
    assert described(ours) == described(theirs)


def test_source_written_for_nvrtc_may_declare_those_names_itself():
    source = "typedef unsigned long long uint64_t; const float M_PI = 3; __global__ void k(uint64_t x) {}"
    assert described(compile(source)["k"]) == [("uint64", False)]


def test_nvidias_libraries_are_found():
    includes = "stdint.h cmath cfloat type_traits limits algorithm mma.h cooperative_groups.h cub/cub.cuh"
    source = "".join(f"#include <{name}>\n" for name in includes.split())
    source += """__global__ void k(float* x) {
        static_assert(std::is_same_v<std::uint64_t, cuda::std::uint64_t>);
        float positive = std::max(x[threadIdx.x], std::numeric_limits<float>::min());
        float sum = cub::BlockReduce<float, 64>().Sum(positive);
        cooperative_groups::this_thread_block().sync();
        x[0] = std::exp(sum) + FLT_EPSILON;
    }"""
    image = compile(source)["k"].image("sm_86")
    assert image.static_shared and not any(section.symbols for section in image.sections)


def test_a_cubin_for_another_target_names_the_way_out():
    with pytest.raises(PlanError, match=r'sm_86, which sm_121 does not run.*module.lower\("sm_121"\)'):
        load(KERNELS / "basics.sm_86.cubin")["saxpy"].image("sm_121")
    with pytest.raises(PlanError, match=r"sm_121, which sm_86 does not run: build it for sm_86$"):
        load(KERNELS / "basics.sm_121.cubin")["saxpy"].image("sm_86")


def test_malloc_is_refused_for_its_kernel_alone():
    module = compile("__global__ void loud(void** p) { *p = malloc(8); } __global__ void quiet() {}")
    assert module["quiet"].image("sm_86").code
    with pytest.raises(PlanError, match=r"'loud'.*malloc"):
        module["loud"].image("sm_86")


def test_a_module_from_a_function():
    asked = []

    def build(target):
        asked.append(target)
        return [KernelImage("made", target, bytes(16), 8)]

    kernel = Module(build)["made"]
    assert [kernel.image(target).target for target in (SM121, SM86, SM121)] == [SM121, SM86, SM121]
    assert asked == [SM86, SM121]


@pytest.mark.parametrize(
    ("call", "argument", "complaint"),
    [
        (load, "no/such.cu", "cannot read 'no/such.cu'"),
        (load, KERNELS, "directory"),
        (load, "__global__ void k() {}", "use wp.compile"),
        (load, b"", "empty"),
        (load, b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not text, a cubin or a fatbin"),
        (load, KERNELS / "rebuild.py", "not a cubin, a fatbin, PTX or a CUDA"),
        (load, 7, "not int"),
        (compile, "layers.cu", "use wp.load"),
        (compile, b"\x7fELF", "not bytes"),
    ],
)
def test_mistaken_arguments(call, argument, complaint):
    with pytest.raises(PlanError, match=complaint):
        call(argument)


def test_const_vectors_and_complex_numbers():
    source = """#include <cuComplex.h>
    enum class Mode : char { slow };
    extern "C" __global__ void k(const float* __restrict__ a, float* const b, const float** c,
        float* const* d, const int (*e)[4], const Mode* f, const volatile int* g,
        const cuDoubleComplex* h, float4 i, uchar3* j) {}
    """
    for module in (compile(source), load(compile(source.replace('extern "C"', "")).cubin("sm_86"))):
        parameters = module["k"].parameters
        assert "".join(name for name, p in zip("abcdefghij", parameters, strict=True) if p.const) == "adefgh"
        assert [p.vector for p in parameters[6:]] == [None, ("float64", 2), ("float32", 4), ("uint8", 3)]


def test_finding_every_kernel_reads_each_name_a_fixed_number_of_times(monkeypatch):
    count, reads, canonical = 300, [], names._canonical
    monkeypatch.setattr(names, "_canonical", lambda name: reads.append(name) or canonical(name))
    module = Module(lambda target: [KernelImage(f"ns::k{n}", target, bytes(16), 8) for n in range(count)])
    assert [module[f"k{n}"].name for n in range(count)] == [f"ns::k{n}" for n in range(count)]
    assert len(reads) <= 4 * count
