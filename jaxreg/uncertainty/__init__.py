"""How far a fit can be trusted: the bootstrap, standard errors and the permutation test."""
