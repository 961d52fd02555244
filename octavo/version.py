"""The release's number, where the build and every module can read it without importing the package's API."""

__version__ = "0.1.0"
