"""Whole .cu files as people write them for nvcc: nvcc compiles them, and only what it cannot is set aside."""

import re
from pathlib import Path

import numpy as np
import pytest

import wholeprog as wp
from tests.support.modules import described
from tests.support.toolkit import nvcc
from wholeprog.compiler import host_code, host_libraries
from wholeprog.compiler.declarations import code_tokens, declared_names
from wholeprog.compiler.sources import gather

pytestmark = pytest.mark.filterwarnings("error::wholeprog.errors.PlanWarning")
QUIET = "--set-aside-host-code"

WHOLE_FILE = r"""
#include <cstdio>
#include <iostream>
#include <string>
#include <vector>
#include <cuda_runtime.h>
#define KERNEL __global__ void
#define CHECK(call) do { if ((call) != cudaSuccess) std::cerr << "failed: }" << std::endl; } while (0)

static std::vector<float> results{1, 2};
constexpr int BIAS = 3;

struct Scale {
    float by;
    __host__ __device__ float operator()(float x) const { return by * x; }
    std::string text() const { return std::to_string(by); }
};

class Timer {
public:
    Timer() : laps{} { CHECK(cudaEventCreate(&start)); }
private:
    cudaEvent_t start;
    std::vector<float> laps;
};

namespace app {
KERNEL scale(float* x, float by) { x[threadIdx.x] = Scale{by}(x[threadIdx.x]) + BIAS; }

template <int N> void launch(float* x) {
    if constexpr (N > 0) scale<<<1, N>>>(x, 2);
}
}

int main() {
    float* x;  // the brace in '{' and in this comment } must not count
    CHECK(cudaMalloc(&x, 1'024));
    app::launch<32>(x);
    std::cout << R"(done })" << '{' << Scale{2}.text();
}
"""


@pytest.fixture
def no_host_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")


@pytest.fixture(params=[pytest.param("nvcc", marks=pytest.mark.long), "nvrtc"])
def either_compiler(request):
    if request.param == "nvrtc":
        request.getfixturevalue("no_host_compiler")


def first_word(kernel, dtype=np.int32):
    out = wp.Buffer("out", dtype, 1)
    return wp.run(wp.Plan(kernel.launch(out, grid=1, block=1)).realize("sm_86"))["out"][0]


@pytest.mark.long
def test_the_kernel_is_nvccs_and_gives_the_right_answer():
    kernel = wp.compile(WHOLE_FILE)["scale"]
    assert kernel.image("sm_86").code == wp.load(nvcc(WHOLE_FILE, "sm_86"))["scale"].image("sm_86").code
    x = wp.Buffer("x", np.float32, 32, init=np.arange(32, dtype=np.float32))
    result = wp.run(wp.Plan(kernel.launch(x, 2, grid=1, block=32)).realize("sm_121"))
    np.testing.assert_array_equal(result["x"], 2 * np.arange(32) + 3)


def test_without_a_host_compiler_it_says_what_it_set_aside(no_host_compiler):
    with pytest.warns(wp.PlanWarning, match=r"(?s)needs g\+\+.*source.cu\(10\), results.*main.*" + QUIET):
        kernel = wp.compile(WHOLE_FILE)["scale"]
    x = wp.Buffer("x", np.float32, 32, init=np.arange(32, dtype=np.float32))
    result = wp.run(wp.Plan(kernel.launch(x, 2, grid=1, block=32)).realize("sm_86"))
    np.testing.assert_array_equal(result["x"], 2 * np.arange(32) + 3)


TEMPLATES = """
#include <cstdio>
enum class Mode : short { fast };
constexpr int N = 1;
namespace app { constexpr int N = BUFSIZ; __global__ void shadowed(int* out) { *out = N; } }
template <class T, int M> __global__ void fill(T* out) { *out = M; }
extern "C" __global__ void typed(const float* x, Mode mode) {}
__constant__ short table[2];
#if 0
__device__ float never;
#endif
int main() { fill<int, SIZE><<<1, 1>>>(0); }
"""


def test_nvcc_sees_the_hosts_templates_and_constants(tmp_path):
    path = tmp_path / "a $(b), c.cu"
    path.write_text(TEMPLATES, encoding="utf-16")
    options = ["-DSIZE=sizeof(int[2])", "-DPAIR=float, 2 + 3", "-lineinfo"]
    module = wp.load(path, options=options, name_expressions=["fill<PAIR>"])
    assert list(module) == ["app::shadowed", "fill<float, 5>", "fill<int, 8>", "typed"]
    assert (first_word(module["shadowed"]), first_word(module["fill<PAIR>"], np.float32)) == (8192, 5)
    assert described(module["typed"]) == [("float32", True), ("int16", False)]
    assert module["typed"].parameters[0].const
    image = module["shadowed"].image("sm_86")
    assert {(line.file, line.line) for line in image.lines} == {(str(path), 5)}
    variables = {each.name: each.dtype for section in image.sections for each in section.symbols}
    assert variables == {"table": "int16"}, "the variables that asked for names and types are gone"


@pytest.mark.long
@pytest.mark.parametrize(
    ("more", "options"),
    [("", ["-G"]), ("void typed(int) {}", []), ("namespace n { __device__ double d; }", [])],
    ids=["debug", "overloaded", "in-a-namespace"],
)
def test_types_that_take_nvcc_a_second_look(more, options):
    module = wp.compile(TEMPLATES + more, options=["-DSIZE=1", *options], name_expressions=["fill<int, 3>"])
    assert first_word(module["fill<int, 3>"]) == 3
    sections = module["typed"].image("sm_86").sections
    types = {each.name: each.dtype for section in sections for each in section.symbols}
    assert types["table"] == "int16" and types.get("n::d", "float64") == "float64"


WITH_CUBLAS = """
#include <cublas_v2.h>
#define CHECK(call) if ((call) != CUBLAS_STATUS_SUCCESS) return 1
cublasHandle_t handle;
template <int M> __global__ void fill(int* out) { int handle = M; *out = handle + sizeof(__nv_bfloat16); }
int main() {
    CHECK(cublasCreate(&handle));
    float took = 0, alpha = cublasSomething();
    for (int i = 0; i < 2; ++i) {
        if (i) took += alpha; else fill<7><<<1, 1>>>(0);
    }
}
"""


def test_an_absent_library_costs_only_the_statements_that_use_it():
    if any(Path(folder, "cublas_v2.h").exists() for folder in ("/usr/include", "/usr/local/include")):
        pytest.skip("cuBLAS is installed")
    with pytest.warns(wp.PlanWarning, match=r"(?s)cublas_v2.h cannot be found.*\(4\), handle.*\(7\), main"):
        module = wp.compile(WITH_CUBLAS)
    assert first_word(module["fill<7>"]) == 9


@pytest.mark.long
def test_an_installed_library_is_not_set_aside(tmp_path):
    (tmp_path / "mpi.h").write_text("#define MPI_VERSION 4\ninline int MPI_Init() { return 0; }")
    source = "#include <mpi.h>\n__global__ void k(int* x) { *x = MPI_VERSION; }\nint main() { MPI_Init(); }"
    assert first_word(wp.compile(source, options=[f"-I{tmp_path}"])["k"]) == 4
    assert list(wp.compile("#ifdef NO\n#include <nccl.h>\n#endif\n" + source, options=[f"-I{tmp_path}"]))


@pytest.mark.long
@pytest.mark.parametrize(
    "source",
    [
        "#include <thrust/count.h>\n#include <thrust/execution_policy.h>\n"
        "__global__ void k(int* x) { *x = 2 + thrust::count(thrust::seq, x, x + 1, 0); }",
        "#include <thrust/device_vector.h>\n__global__ void k(int* x) { *x = 3; }\n"
        "int main() { thrust::device_vector<int> v(1); k<<<1, 1>>>(v.data().get()); }",
        "#include <torch/extension.h>\n__global__ void k(int* x) { *x = 3; }\n"
        "void go(torch::Tensor x) { k<<<1, 1>>>(x.data_ptr<int>()); }\n"
        'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("go", &go); }',
        "#include <cstdio>\n__global__ void k(int* x) { *x = SEEK_END + 1; }",
        "int three() { return 3; }\n__global__ void k(int* x) { *x = three(); }\n"
        "int main() { k<<<1, 1>>>(0); }",
    ],
    ids=["thrust-on-device", "thrust-on-host", "torch", "libc-constant", "unmarked-helper"],
)
def test_files_that_only_one_compiler_takes(source):
    assert first_word(wp.compile(source, options=[QUIET])["k"]) == 3


def test_a_runtime_function_needs_no_include(no_host_compiler):
    source = "__global__ void k() { cudaGridDependencySynchronize(); }"
    assert wp.compile(source, options="-arch=sm_121")["k"].image("sm_121").code


@pytest.mark.long
def test_targets_may_take_different_compilers():
    source = """#include <cstdint>
    #include <cstdio>
    __global__ void k(uint64_t* x) {
    #if __CUDA_ARCH__ > 900
        *x = BUFSIZ;
    #endif
    }"""
    kernel = wp.compile(source)["k"]
    assert kernel.image("sm_121").code != kernel.image("sm_86").code


def test_host_code_in_a_local_header(tmp_path, either_compiler):
    (tmp_path / "common.h").write_text("#include <vector>\ninline std::vector<int> sizes() { return {1}; }\n")
    (tmp_path / "k.cu").write_text('#include "common.h"\n__global__ void k(int* x) { *x = 1; }\n')
    assert list(wp.load(tmp_path / "k.cu", options=QUIET)) == ["k"]


def test_a_mistake_in_a_kernel_keeps_its_line(either_compiler):
    source = WHOLE_FILE + "__global__ void wrong() { oops; }"
    line = source.count("\n") + 1
    with pytest.raises(wp.CompileError, match=rf'source.cu\({line}\): error: identifier "oops"') as caught:
        wp.compile(source)
    assert "vector" not in str(caught.value)


# In each, a kernel would still compile, and mean something else, if what has the error simply went.
NEEDED_BY_THE_KERNEL = {
    "member": "struct Pair { oops a; };\n#define size(x) sizeof(Pair)",
    "overload": "constexpr int size(double) { return 1; }\nconstexpr int size(int) { return oops; }",
    "unmarked-overload": "int size(double) { return 1; }\nint size(int) { return oops; }",
    "statement": "int size(int x) {\nx += oops;\nreturn x; }",
    "specialization": "template <class T> struct S { enum { n = 1 }; };\n"
    "template <> struct S<int> { enum { n = oops }; };\n#define size(x) S<int>::n",
    **{
        name: f"constexpr int N = 1; typedef char T;\nnamespace app {{\n{inner}\n"
        "__device__ int size(int) { return N + sizeof(T); } }\nusing app::size;"
        for name, inner in {
            "constant": "constexpr int M = 2, N = oops;",
            "constructed-constant": "const int N(oops);",
            "enumerator": "enum { M, N = oops };",
            "typedef": "typedef oops T;",
            "alias": "using T = oops;",
            "macro": "#define CONSTANT(name) constexpr int name = oops\nCONSTANT(N);",
        }.items()
    },
}


@pytest.mark.parametrize("declarations", NEEDED_BY_THE_KERNEL.values(), ids=NEEDED_BY_THE_KERNEL)
def test_a_cut_never_changes_a_kernel(declarations, either_compiler):
    source = declarations + "\n__global__ void k(int* x) { *x = size(0); }\nint main() { k<<<1, 1>>>(0); }"
    with pytest.raises(wp.CompileError, match='"oops"'):
        wp.compile(source, options=QUIET)


def test_a_failing_static_assert_is_an_error(either_compiler):
    source = (
        'static_assert(48 % 32 == 0, "whole warps");\n__global__ void k() {}\nint main() { k<<<1, 1>>>(); }'
    )
    with pytest.raises(wp.CompileError, match="whole warps"):
        wp.compile(source, options=QUIET)


def test_an_absent_headers_macro_is_not_taken_for_zero(either_compiler):
    source = "#include <nccl.h>\n#if NCCL_MAJOR > 1\n#define N 2\n#else\n#define N 1\n#endif\n"
    source += "__global__ void k(int* x) { *x = N; }"
    with pytest.raises(wp.CompileError, match=r"\(2\).*tests NCCL_MAJOR"):
        wp.compile(source)
    assert first_word(wp.compile(source, options="-DNCCL_MAJOR=2")["k"]) == 2


def test_a_missing_header_is_still_an_error(either_compiler):
    with pytest.raises(wp.CompileError, match=r"config\.h"):
        wp.compile('#include "config.h"\n__global__ void k() {}\nint main() { k<<<1, 1>>>(); }')


@pytest.mark.parametrize(
    ("declaration", "names"),
    [
        ("static std::map<int, Key> a = {{1, b}}, *c[N];", "a c"),
        ("typedef struct Tag { int member; } Name;", "Tag Name"),
        ("template <class T, int N = 2> struct S : Base<T> {};", "S"),
        ("enum class E : int { a };", "E"),
        ("typedef void (*callback)(int x);", "callback"),
        ("using a::b;", "b"),
        ("using namespace a;", ""),
        ("int Class::member = 1;", ""),
        ("total += a * b;", ""),
        ("call(a, b);", ""),
    ],
)
def test_declared_names(declaration, names):
    assert declared_names(code_tokens(declaration)) == names.split()


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("if (MPI_A) { a(); } else b(); c();", "X c();"),
        (
            "if (a) MPI_A(); else if (b) c(); else { MPI_B(); d(); }",
            "if (a) X else if (b) c(); else { X d(); }",
        ),
        (
            "switch (a) { case n::b: MPI_A(); break; default: c(); }",
            "switch (a) { case n::b: X break; default: c(); }",
        ),
        ("do a(); while (MPI_A); b();", "X b();"),
        ("try { MPI_A(); } catch (...) { a(); }", "try { X } catch (...) { a(); }"),
        ("{ int n = MPI_A; f(n); } g(n);", "{ X X } g(n);"),
    ],
)
def test_statements_are_cut_whole(body, left):
    sources = gather("k.cu", f"void f() {{ {body} }}", Path.cwd(), [], [])
    faults = host_code.faults_of_absence(sources, host_libraries.names_of(["mpi.h"]))
    text = host_code.without_faults(sources, [], faults)[0].text
    assert " ".join(re.sub(r'asm volatile\(".*?"\);', "X", text).split()) == f"void f() {{ {left} }}"
