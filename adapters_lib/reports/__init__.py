"""Formatting results: terminal text and the HTML report."""
