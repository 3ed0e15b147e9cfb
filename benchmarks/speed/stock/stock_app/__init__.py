"""The app that Flower's PyTorch quickstart leads to. It uses nothing of fedsight."""
