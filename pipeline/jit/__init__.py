"""Numba support: compilation decorators, cache keys and LLVM intrinsics."""
