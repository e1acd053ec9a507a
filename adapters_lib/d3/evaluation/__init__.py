"""Attacks on the routed system, and the metrics computed from them."""
