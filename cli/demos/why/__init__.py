"""The "why" demos. Each tests one claim about the Transformer, in the same frame."""
