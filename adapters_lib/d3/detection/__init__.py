"""Threat scores: the divergence detector and the KDE baseline."""
