"""Kernels that numba compiles for this CPU on first use. Importing them takes half a second.

numba's cache notices an edit only to the file that holds a function. After editing a function that
another file calls, delete this folder's __pycache__.
"""
