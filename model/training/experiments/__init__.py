"""Experiments: the same training under several conditions and seeds, and what the scores show.

design.py      reads --vary, and lists the conditions
planning.py    prepares the data once, makes the conditions fair, and writes their runs
running.py     the way in: trains the runs on all cores (worker.py)
stored.py      the experiment's folder
results.py     reads the scores, and judges them (verdicts.py, power_law.py)
"""
