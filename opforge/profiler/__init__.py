"""Problem spaces, verification, timing, results and reports."""
