"""Training in FP8: every recipe's cast, experts, a linear layer, and a whole run."""
