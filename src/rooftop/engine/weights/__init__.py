"""A checkpoint's tensors, from its files to the names and formats of a program."""
