"""From a trained model to text."""

from pathlib import Path

# `tfm.model.inference.packing`, `.int8` and `.fast` are public names of code that is in kernels/.
__path__.append(str(Path(__file__).parent / "_aliases"))
