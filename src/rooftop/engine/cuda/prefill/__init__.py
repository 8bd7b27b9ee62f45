"""Passes of many rows, as a launch for each phase."""
