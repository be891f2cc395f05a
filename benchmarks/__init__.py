"""Speed and memory targets. Run each on a GPU, from the checkout: python -m benchmarks.NAME"""
