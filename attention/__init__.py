"""Fused attention, the KV cache and rotary embeddings."""
