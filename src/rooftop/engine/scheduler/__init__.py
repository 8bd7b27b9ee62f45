"""Decides which requests run, and which KV pages they hold."""
