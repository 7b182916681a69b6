"""One λ per feature group, by the gradient of the cross-validated loss."""
