"""Choosing tokens on the card."""
