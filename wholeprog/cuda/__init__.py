"""`wholeprog exec`: the CUDA runtime API, served to unchanged programs. See docs/cuda-programs.md."""

__all__: list[str] = []
