"""Stand-ins for the host's headers, which NVRTC lacks and which real .cu files include all the same."""

from __future__ import annotations

_WIDTHS = [f"{kind}{bits}" for kind in ("", "_least", "_fast") for bits in (8, 16, 32, 64)]
_INTEGER_TYPES = [f"{sign}int{width}_t" for sign in ("", "u") for width in (*_WIDTHS, "ptr", "max")]

_MATH_CONSTANTS = {
    "INFINITY": "__builtin_bit_cast(float, 0x7f800000)",
    "NAN": "__builtin_bit_cast(float, 0x7fc00000)",
    "HUGE_VAL": "__builtin_bit_cast(double, 0x7ff0000000000000)",
    "HUGE_VALF": "__builtin_bit_cast(float, 0x7f800000)",
    "M_E": "2.7182818284590452354",
    "M_LOG2E": "1.4426950408889634074",
    "M_LOG10E": "0.43429448190325182765",
    "M_LN2": "0.69314718055994530942",
    "M_LN10": "2.30258509299404568402",
    "M_PI": "3.14159265358979323846",
    "M_PI_2": "1.57079632679489661923",
    "M_PI_4": "0.78539816339744830962",
    "M_1_PI": "0.31830988618379067154",
    "M_2_PI": "0.63661977236758134308",
    "M_2_SQRTPI": "1.12837916709551257390",
    "M_SQRT2": "1.41421356237309504880",
    "M_SQRT1_2": "0.70710678118654752440",
}

# NVRTC declares these in the global namespace, each also with an f after its name.
_MATH_FUNCTIONS = (
    "acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 fabs fdim "
    "floor fma fmax fmin fmod frexp hypot ilogb ldexp lgamma llrint llround log log10 log1p log2 logb lrint "
    "lround modf nearbyint nextafter pow remainder remquo rint round scalbn sin sinh sqrt tan tanh tgamma "
    "trunc"
)

# NVIDIA's own C++ library has these, in cuda::std.
_FROM_LIBCUDACXX = "algorithm array bit complex concepts functional limits numeric tuple type_traits utility"

# What these declare for the device is built into NVRTC, and the rest is for the host.
_EMPTY = (
    "assert.h cassert ctype.h cctype errno.h cerrno signal.h csignal stdarg.h cstdarg stdbool.h time.h ctime "
    "atomic bitset chrono condition_variable deque exception filesystem fstream future initializer_list "
    "iomanip ios iostream istream iterator list map memory mutex new optional ostream queue random set "
    "sstream stack stdexcept string string_view thread typeinfo unordered_map unordered_set vector "
    "any charconv clocale cwchar forward_list locale regex shared_mutex span streambuf valarray variant "
    "arpa/inet.h dirent.h dlfcn.h fcntl.h getopt.h glob.h malloc.h memory.h netinet/in.h omp.h "
    "pthread.h sched.h strings.h sys/ioctl.h sys/mman.h sys/resource.h sys/socket.h sys/stat.h sys/time.h "
    "sys/utsname.h sys/wait.h unistd.h"
)

# <cub/cub.cuh> itself refuses NVRTC, for the sake of its host-side half.
_CUB = {
    "block": "adjacent_difference discontinuity exchange histogram load merge_sort radix_rank radix_sort "
    "reduce scan store",
    "warp": "exchange load merge_sort reduce scan store",
    "thread": "load operators reduce store",
}


def _in_std(*names: str) -> str:
    return "namespace std {\n" + "".join(f"using ::{name};\n" for name in names) + "}\n"


def _libcudacxx(header: str) -> str:
    return f"#include <cuda/std/{header}>\nnamespace std {{ using namespace ::cuda::std; }}\n"


# Each also serves under its C++ name: <cstdint> for <stdint.h>.
_C_HEADERS = {
    "stdint": "#include <cuda/std/cstdint>\n"
    + "".join(f"using ::cuda::std::{name};\n" for name in _INTEGER_TYPES)
    + _in_std(*_INTEGER_TYPES, "size_t"),
    "inttypes": "#include <stdint.h>\n",
    "limits": "#include <cuda/std/climits>\n",
    "float": "#include <cuda/std/cfloat>\n",
    "math": "".join(
        f"#ifndef {name}\n#define {name} {value}\n#endif\n" for name, value in _MATH_CONSTANTS.items()
    )
    + _in_std(*(name + suffix for name in _MATH_FUNCTIONS.split() for suffix in ("", "f")))
    + _in_std("abs", "isfinite", "isinf", "isnan", "signbit"),
    "stddef": "#undef offsetof\n#define offsetof(type, member) ((size_t)__INTADDR__(&((type*)0)->member))\n"
    + _in_std("size_t", "ptrdiff_t"),
    "stdlib": "#include <stddef.h>\n#include <sys/types.h>\n"
    + _in_std("abs", "labs", "llabs", "malloc", "free"),
    "stdio": "#include <stddef.h>\n" + _in_std("printf"),
    "string": "#include <stddef.h>\n" + _in_std("memcpy", "memset"),
}

_BODIES = {
    **{spelling: body for name, body in _C_HEADERS.items() for spelling in (f"{name}.h", f"c{name}")},
    **{name: _libcudacxx(name) for name in _FROM_LIBCUDACXX.split()},
    **dict.fromkeys(_EMPTY.split(), "namespace std {}\n"),
    "sys/types.h": "typedef unsigned short ushort;\ntypedef unsigned uint;\ntypedef unsigned long ulong;\n"
    "typedef long ssize_t;\n",
    "cub/cub.cuh": "".join(
        f"#include <cub/{level}/{level}_{name}.cuh>\n"
        for level, names in _CUB.items()
        for name in names.split()
    ),
}

STANDARD_HEADERS = {name: "#pragma once\n" + body for name, body in _BODIES.items()}

# nvcc includes these headers unasked, so files use what they declare. For each such name, its header.
_IMPLICIT_NAMES = {
    **dict.fromkeys(_INTEGER_TYPES, "stdint.h"),
    **dict.fromkeys(_MATH_CONSTANTS, "math.h"),
    **dict.fromkeys(_MATH_FUNCTIONS.split(), "math.h"),
    **dict.fromkeys(("ushort", "uint", "ulong", "ssize_t"), "sys/types.h"),
    **dict.fromkeys(("size_t", "offsetof"), "stddef.h"),
    **dict.fromkeys(
        ("CHAR_BIT", "UCHAR_MAX", "USHRT_MAX", "UINT_MAX", "ULONG_MAX", "ULLONG_MAX"), "limits.h"
    ),
    **{
        f"{kind}_{end}": "limits.h"
        for kind in ("CHAR", "SHRT", "INT", "LONG", "LLONG")
        for end in ("MIN", "MAX")
    },
}


def implicit_header(name: str) -> str | None:
    """The header that would have declared a name under nvcc, if NVRTC can have it too."""
    is_runtime_call = name.startswith("cuda") and name[4:5].isupper()
    return "cuda_device_runtime_api.h" if is_runtime_call else _IMPLICIT_NAMES.get(name)
