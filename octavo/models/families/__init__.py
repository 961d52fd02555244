"""A module for each family, named after its `model_type`. docs/adding-a-family.md shows how to write one.

Each has DEFAULTS, which is what transformers assumes for a key that a config lacks, and `describe`, which
turns the config's `Settings` into an `Architecture`.
"""
