"""The CPU runtime: SIMD types for Numba, compilation and its cache, and the thread pool."""
