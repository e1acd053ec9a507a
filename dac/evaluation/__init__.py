"""Robust accuracy, and the checks for gradient masking."""
