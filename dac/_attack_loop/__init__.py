"""Internal: one attack call, from the caller's batch to its adversarial examples."""
