"""Choosing λ: folds, leave-one-out, cross-validation, tuning and resampling."""
