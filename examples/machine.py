"""Where the examples run."""

import torch

ON_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)  # The examples are in bf16.
DEVICE = "cuda" if ON_GPU else "cpu"
NOTICE = torch.cuda.get_device_name() if ON_GPU else "No GPU with bf16: small sizes, whose times mean nothing"
