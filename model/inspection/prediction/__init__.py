"""Why a model predicts what it does: the logit lens, attribution, patching and circuits."""
