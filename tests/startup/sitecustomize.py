"""Runs in every interpreter of the tests."""

import gc

# At the default of 700 objects, collecting takes a quarter of the time that importing torch does.
gc.set_threshold(100_000)
