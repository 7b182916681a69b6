"""Wide banded ridge for many targets, which share a few sets of λ and their factorisations."""
