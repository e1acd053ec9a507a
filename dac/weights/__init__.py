"""The weight update: an optimiser, weight averaging and adversarial weight perturbation."""
