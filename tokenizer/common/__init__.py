"""Errors, notices, limits and atomic writes, which all three packages use."""
