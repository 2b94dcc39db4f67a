"""The course of `tfm learn`. Each exercise's solution is a function of the model itself.

`syllabus` lists the exercises, `chapters/` holds them, and `check` judges an answer.
"""
