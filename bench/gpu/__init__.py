"""Benchmarks on a GPU, beside cuBLAS and PyTorch's attention. They need a CUDA build of PyTorch."""
