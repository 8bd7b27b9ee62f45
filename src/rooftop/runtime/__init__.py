"""Compiling and launching CUDA C++ at run time. Internal."""
