"""Fitting: check the input once, plan the memory, call a solver and build the result."""
