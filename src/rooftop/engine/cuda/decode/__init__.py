"""The persistent kernel, which takes step after step of a few rows."""
