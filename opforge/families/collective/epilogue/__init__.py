"""`team.epilogue`: the epilogue's stages and row skeleton, with an all-reduce after each rank's own sums and scales."""
