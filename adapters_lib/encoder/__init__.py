"""Robust image encoders, trained without labels."""
