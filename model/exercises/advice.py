"""What the errors that learners meet most often mean, in plain words."""

import re

_ADVICE = {
    r"size of tensor a .* must match": (
        "torch lines two shapes up from the right, and each pair of sizes must be equal or 1. "
        "After a sum, mean or max, keepdim=True keeps the 1. A matrix product is @, not *."
    ),
    r"cannot be multiplied|batch2 tensor|size mismatch|inconsistent tensor size": (
        "In a @ b, the last size of a must equal the second last size of b. "
        "Does one of them need .transpose(-2, -1)? (.T reverses ALL the dimensions.)"
    ),
    r"shape of the mask": "Indexing with a mask does not broadcast it. masked_fill does.",
    r"expanded size of the tensor": "The slice and the value that is written into it differ in "
    "shape. x[..., a:b, :] slices the second last dimension, whatever stands in front.",
    r"out of bounds for dimension": "An index is used on the wrong dimension. x[i] takes rows; "
    "x[rows, columns] takes one number for each pair of indices.",
    r"view size is not compatible": "After a transpose, use .reshape in place of .view.",
    r"is invalid for input of size": "A reshape keeps every number, so its sizes must multiply "
    "to the same total. Read the sizes from the input's .shape.",
    r"bitwise_xor|for \^": "In Python a power is **, not ^.",
    r"ints?\b.*\bfloat|'float' object cannot be interpreted|indices must be integers": (
        "Sizes and indices are whole numbers. / always gives a float; // gives a whole number."
    ),
    r"must be Tensor, not (int|float)": "torch's functions take tensors. For a plain number, "
    "use the math module, as in math.sqrt(d).",
    r"return_types\.(max|min|sort|topk)": "With a dim, max, sort and topk return two things: "
    "take .values or .indices.",
    r"Boolean value of Tensor": "`if`, `not`, `and` and max() want one value, not a tensor. Write "
    "`is not None` to test for None, ~ to invert a mask, and .amax() for the largest value.",
    r"only one element tensors|cannot be converted to Scalar": "The math module and .item() take "
    "one number. For a whole tensor, use torch's own function, such as torch.exp.",
    r"Dimension out of range|too many indices|values to unpack|number of subscripts": (
        "The input has another number of dimensions than this line expects. Count from the "
        "end (-1, -2), or write `...` for the dimensions in front."
    ),
    r"permute\(": "permute wants the new order of ALL the dimensions. transpose swaps two.",
    r"1D tensors expected": "torch.dot takes only two vectors. @ makes many dot products at once.",
    r"used as indices must be": "The tensor inside the [ ] must hold whole numbers, such as ids. "
    "The tensor that they pick from stands in front.",
    r"t\(\) expects": "For more than two dimensions, use .transpose(-2, -1).",
    r"NoneType|not bool\b|got \(bool": "If an argument can be None, test for that first. "
    "A method that works in place, such as list.append, also returns None.",
    r"only supports boolean masks|condition to be a boolean": "A mask needs dtype=torch.bool.",
    r"modified by an inplace operation|leaf Variable": "The gradient needs a tensor's old value. "
    "Write x = x / y in place of x /= y, and use methods without a final underscore.",
    r"numpy\(\) on Tensor that requires grad": "numpy keeps no gradients. Stay with torch.",
    r"name 'F' is not": "Add: import torch.nn.functional as F",
    r"name 'nn' is not": "Add: from torch import nn",
    r"name '(torch|math|itertools|collections)' is not": "Import it at the top of the file.",
    r"is not defined|not associated with a value": "Check its spelling, and that it is set or "
    "imported before this line, whichever way an `if` goes.",
    r"unhashable type: 'list'": "A list cannot be a key. Use a tuple: (a, b).",
    r"KeyError": "A plain dict has no entry until you make one. A Counter starts each at 0.",
    r"(tuple|list|string) index out of range": "The last token has no neighbour after it. "
    "Check where the loop stops.",
    r"k out of range": "topk cannot take more values than there are.",
    r"same number of dimensions": "gather wants as many dimensions in its index as in its input. "
    "x[:, None] adds one.",
    r"'Tensor' object is not callable|'torch.Size' object is not callable": (
        "This is a value, not a function. Index it with square brackets, as in x[i] or x.shape[-1]."
    ),
    r"builtin_function_or_method": "A method is not called here: "
    "it needs its brackets, as in x.size(-1) or x.exp().",
    r"'Layer'": "This argument is a function. Call it on a tensor, as in layer(x).",
    r"RecursionError": "The function calls itself without end. For torch's function of the same "
    "name, write torch. in front.",
    r"EOFError": "A check types nothing, so input() cannot work. Use the function's arguments.",
}


def advice_for(error: BaseException) -> str:
    words = f"{type(error).__name__}: {error}"
    return next((advice for sign, advice in _ADVICE.items() if re.search(sign, words)), "")
