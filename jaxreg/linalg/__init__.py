"""Gram matrices and kernels, their factorisations, and conjugate gradients."""
