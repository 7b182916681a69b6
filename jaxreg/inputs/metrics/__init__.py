"""The `metric` argument, as a function of predictions."""
