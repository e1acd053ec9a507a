"""Internal: the model call, its gradient and PGD, as pure functions of tensors."""
