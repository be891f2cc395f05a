"""The example's transformer, trained with each recipe, against the same run in bf16."""

import torch
from fp8_training import RECIPES, STEPS, texts, train

from benchmarks.record import attempt, check, table

MOST_DIFFERENCE = 0.02


def bigram_loss() -> float:
    """On the held-out text, of the model that counts pairs of bytes: about the best that needs no attention."""
    training, held_out = (text[:-1].long() * 256 + text[1:] for text in texts())
    counts = torch.bincount(training, minlength=256 * 256).view(256, 256) + 0.01
    return -(counts / counts.sum(1, keepdim=True)).log().flatten()[held_out].mean().item()


def losses() -> None:
    bf16 = train("bf16")
    runs = {}
    for recipe in RECIPES:
        with attempt(f"training with {recipe} scaling"):
            runs[recipe] = train(recipe)
    lines = [
        [name, f"{run.loss:.4f}", f"{run.loss / bf16.loss - 1:+.2%}", run.step_milliseconds]
        for name, run in ({"bf16": bf16} | runs).items()
    ]
    table(["recipe", f"held-out loss after {STEPS} steps", "against bf16", "ms a step"], lines)

    # Else the recipes could agree with bf16 on a plateau, which the head reaches with no help from the FP8 layers.
    bigrams = bigram_loss()
    claim = "bf16's loss is under 0.9x a bigram model's"
    check(claim, f"{bf16.loss:.3f} against {bigrams:.3f}", bf16.loss < 0.9 * bigrams)
    for recipe, run in runs.items():
        difference = run.loss / bf16.loss - 1
        claim = f"{recipe} scaling: the loss is within {MOST_DIFFERENCE:.0%} of bf16's"
        check(claim, f"{difference:+.2%}", abs(difference) <= MOST_DIFFERENCE)
