"""The trained cascade: weights, γ policies, the budget table and the model file. Needs numpy alone."""
