"""The Transformer. Start with `attention`, then `layers` and `transformer`; `api` is for programs."""
