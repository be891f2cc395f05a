"""Adapters for other libraries' arrays and streams, and the two executors of a plan."""
