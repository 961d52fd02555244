"""The CPU back end of `attention`: each function returns the steps of one operation."""

from octavo.attention.cpu.append import append, append_before
from octavo.attention.cpu.attend import attend
from octavo.attention.cpu.rotate import rotate
from octavo.attention.cpu.state import merge

__all__ = ["append", "append_before", "attend", "merge", "rotate"]
