"""The pure JAX functions: the cost, the textbook methods and `solve`."""
