"""Token files in, batches out: text, examples, lists and pairs, and the validation split."""
