"""Environment variables that hold a newer x86 processor to an older one's instructions."""

_HASWELL = "+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+avx,+avx2,+fma,+f16c"

AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": _HASWELL,
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "CT2_FORCE_CPU_ISA": "AVX2",
}
AVX_VNNI = AVX2 | {"NUMBA_CPU_FEATURES": f"{_HASWELL},+avxvnni"}  # Intel's laptops since 2021
