"""From records to token files, and from those to batches.

batches.py says what a batch is, and split.py and copies.py hold validation data out. text.py serves
running text, and examples.py anything that has an end. The rest each serve one or two objectives.
"""
