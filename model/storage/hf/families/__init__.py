"""The published model families. To add one, describe it in a file here and list it below.

A family is a choice of our settings, and other names for the same things. `family.py` explains
the tables, and "Add a family" in docs/pretrained.md works through an example.
"""

from tfm.model.storage.hf.families.bert import BERT, DISTILBERT, ROBERTA, XLM_ROBERTA
from tfm.model.storage.hf.families.gpt2 import GPT2
from tfm.model.storage.hf.families.gpt_neox import GPT_NEOX
from tfm.model.storage.hf.families.llama import ARCEE, EUROBERT, LLAMA, QWEN2, QWEN3
from tfm.model.storage.hf.families.t5 import T5

# A model trained from nothing is exported as the first family here that can hold it.
FAMILIES = {
    family.name: family
    for family in (
        *(GPT2, LLAMA, QWEN2, QWEN3, ARCEE, GPT_NEOX),
        *(BERT, ROBERTA, XLM_ROBERTA, DISTILBERT, EUROBERT),
        T5,
    )
}
