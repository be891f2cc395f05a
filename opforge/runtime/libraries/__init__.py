"""One adapter per array library. Each is imported when its first array is seen."""
