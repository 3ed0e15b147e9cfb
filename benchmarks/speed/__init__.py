"""fedsight beside a stock Flower app and the bare passes. docs/speed.md explains it."""
