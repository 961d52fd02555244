"""What the families of models are: their configs, and the names and shapes of their tensors."""
