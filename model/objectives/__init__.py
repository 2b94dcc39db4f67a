"""What is learned. Each objective is one way to learn, and has one file.

text.py           predict the next token, as GPT does; read this one first
lists.py          the same for short items, such as names or sums
masked.py         fill in blanks, as BERT does
pairs.py          translate, as in the 2017 paper
conversations.py  answer in a chat: supervised fine-tuning (SFT)
labels.py         classify a text
choices.py        answer multiple-choice questions (only scored, never trained)
preferences.py    prefer the chosen answer (DPO)
rewards.py        learn from the rewards of its own answers (GRPO)

objective.py is their base class, table.py lists them, and support/ has what they are built with.
Their batches are built in model/data, and their losses on model/evaluation/loss.py.
"""
