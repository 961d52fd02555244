"""Testing the Arm kernels on another kind of machine: `make test-arm`."""
