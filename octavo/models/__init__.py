"""What the families of models are: each maps a config and its tensors' names to an `Architecture`."""
