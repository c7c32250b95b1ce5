"""Statistics over whole batches, for observers. Importing any module loads Numba and its kernels."""
