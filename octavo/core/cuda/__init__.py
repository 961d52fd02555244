"""The CUDA runtime: the CuPy seam, NVRTC, and the headers that all kernels share."""
