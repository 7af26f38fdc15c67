"""From source files to modules of kernels: NVRTC, nvcc and nvJitLink, behind the disk cache."""
