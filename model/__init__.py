"""The Transformer. Read `attention`, `layers`, then `transformer`; `api` is for programs."""
