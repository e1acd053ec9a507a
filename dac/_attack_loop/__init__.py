"""Internal: the one attack loop, with the gradient and norm computations that it uses."""
