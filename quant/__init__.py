"""Quantized weights: quantize, permute, linear, embedding, foreign formats, and the file format."""
