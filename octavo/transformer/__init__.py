"""Norms and the fused multi-layer stack."""
