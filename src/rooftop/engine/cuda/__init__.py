"""The persistent kernel, and the host code that packs for it and launches it."""
