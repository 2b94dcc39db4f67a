"""What the objectives are built with. None of these files is an objective.

settings.py        their flags, and the flags that name their data
opening.py         opens the training data; evaluate.py opens test data, and scores it
choose.py          picks the objective for the data
preparation.py     the steps from records to token files
language.py        the base of those that are measured in bits per byte
guard.py           the base of preferences and rewards, which keeps a model fluent
labels_head.py     a classifier's first weights
labels_teacher.py  a new classifier's linear teacher
"""
