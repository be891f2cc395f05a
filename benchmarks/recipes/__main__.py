"""Training in FP8: every recipe's cast, experts, a linear layer, and a whole run."""

from benchmarks.command.cli import main

if __name__ == "__main__":
    main("recipes")
