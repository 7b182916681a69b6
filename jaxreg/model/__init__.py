"""The families and the objective, to be read beside the formulas."""
