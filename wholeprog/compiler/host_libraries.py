"""Libraries that only host code calls, and stand-ins for their headers where those are not installed."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class HostLibrary:
    """A library whose absence need not keep a file's kernels from loading.

    Attributes:
        headers: matches the names of its headers. Those that device code needs, such as curand_kernel.h, are
            left out.
        names: matches the start of each name that it declares.
        stand_in: what its headers bring along that kernels may lean on.
    """

    headers: str
    names: str
    stand_in: str = ""


def _including(*headers: str) -> str:
    return "".join(f"#include <{header}>\n" for header in headers)


_HALVES = _including("cuda_fp16.h", "cuda_bf16.h")
_NUMBERS = _HALVES + _including("cuComplex.h", "stdint.h")
_FFT_NUMBERS = _including("cuComplex.h") + (
    "typedef float cufftReal;\ntypedef double cufftDoubleReal;\n"
    "typedef cuComplex cufftComplex;\ntypedef cuDoubleComplex cufftDoubleComplex;\n"
)

HOST_LIBRARIES = (
    HostLibrary(r"cublas(_v2|_api|Lt|Xt)?\.h", r"cublas[A-Z]|CUBLAS(LT)?_", _NUMBERS),
    HostLibrary(r"cudnn(_frontend)?\.h", r"cudnn[A-Z]|cudnn_frontend\b|CUDNN_"),
    HostLibrary(r"cufft(Xt)?\.h", r"cufft(?!(Double)?(Real|Complex)\b)[A-Z]|CUFFT_", _FFT_NUMBERS),
    HostLibrary(r"curand\.h", r"curand[A-Z]|CURAND_"),
    HostLibrary(r"cusolver(Dn|Sp|Rf)\.h", r"cusolver[A-Z]|CUSOLVER_", _NUMBERS),
    HostLibrary(r"cusparse(_v2)?\.h", r"cusparse[A-Z]|CUSPARSE_", _NUMBERS),
    HostLibrary(r"nccl\.h", r"nccl[A-Z]|NCCL_", _HALVES),
    HostLibrary(r"mpi\.h", r"MPI_"),
    HostLibrary(r"nvml\.h", r"nvml[A-Z]|NVML_"),
    HostLibrary(r"(nvtx3/)?(nvToolsExt\w*\.h|nvtx3\.hpp)", r"nvtx[A-Z3]|NVTX3?_"),
    HostLibrary(r"cuda_profiler_api\.h", r"cudaProfiler(Start|Stop)\b"),
    HostLibrary(
        r"(torch|ATen|c10)/[\w/]+\.h",
        r"(torch|at|c10|py)\s*::|(TORCH|AT|C10|PYBIND11)_",
        _HALVES + _including("stdint.h", "cmath", "algorithm", "string", "tuple", "vector"),
    ),
    HostLibrary(r"pybind11/\w+\.h|Python\.h", r"(py|pybind11)\s*::|PYBIND11_|Py[A-Z_]"),
    HostLibrary(r"(GL|GLFW)/\w+\.h|cuda_gl_interop\.h", r"(gl|glut|glew|glfw)[A-Z]|GL[A-Z]*_|GL[a-z]"),
    HostLibrary(r"opencv2/[\w/]+\.hpp", r"cv\s*::|CV_"),
)


def libraries_of(headers: Iterable[str]) -> dict[str, HostLibrary]:
    """For each of these headers that belongs to one, its library."""
    return {
        header: library
        for header in sorted(headers)
        for library in HOST_LIBRARIES
        if re.fullmatch(library.headers, header)
    }


def stand_ins(headers: Iterable[str]) -> dict[str, str]:
    return {header: "#pragma once\n" + library.stand_in for header, library in libraries_of(headers).items()}


def names_of(headers: Iterable[str]) -> re.Pattern[str]:
    """Matches the start of each name that these headers would declare."""
    return re.compile("|".join(library.names for library in libraries_of(headers).values()) or "(?!)")
