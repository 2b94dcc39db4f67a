"""Faster implementations of the readable code. `checking.py` compares each with the original."""
