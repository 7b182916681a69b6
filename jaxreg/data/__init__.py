"""What a solver needs from X: rows, products and Gram matrices, in blocks that fit in memory."""
