"""`python -m benchmarks`: runs the parts, saves what they report, scores it, and writes the page from it."""
