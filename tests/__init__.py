"""Importing the package turns guard pages on, if asked, so that they reach the ranks of an MPI job too."""

import os

if os.environ.get("OCTAVO_TEST_GUARDS"):
    from tests import guards

    guards.install()
