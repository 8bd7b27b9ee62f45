"""Drafting within the persistent kernel."""
