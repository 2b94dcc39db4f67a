"""From files to batches: preparation, the validation split, and the datasets."""
