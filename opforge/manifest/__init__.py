"""Compiles, caches and registers operations, and dispatches calls to them."""
