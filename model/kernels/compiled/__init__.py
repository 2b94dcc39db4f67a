"""Kernels that numba compiles for this CPU on first use. Importing them takes half a second."""
