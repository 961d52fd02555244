"""Dispatch, dtypes, argument records and the two runtimes. Nothing here knows an operation."""
