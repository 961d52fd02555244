"""GGUF, the format of llama.cpp: its container, its blocks, and the model that a file describes."""
