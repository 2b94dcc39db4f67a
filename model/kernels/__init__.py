"""Faster equals of the readable code."""
