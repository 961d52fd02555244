"""Running a model: its forward pass, the scheduler of requests, `Model` and `Executor`."""
