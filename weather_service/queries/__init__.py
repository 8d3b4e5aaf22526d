"""Turns validated queries into responses."""
