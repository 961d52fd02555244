"""Weights whose codes are packed as streams of bits: GPTQ, AWQ, compressed-tensors, MLX and MatMulNBits."""
