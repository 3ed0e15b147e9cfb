"""fedsight beside stock Flower, other frameworks and bare PyTorch."""
