"""The numerical methods. They take checked input and know nothing of folds, labels or results."""
