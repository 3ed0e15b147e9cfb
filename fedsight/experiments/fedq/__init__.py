"""FedQ against its baselines, on embeddings, by the functions that its strategy and sites call.

A `trial` is one simulated federation, and each of the `methods` fits classifiers to it. Each of the
`studies` compares some of them, and the `sweep` repeats the studies over seeds for the `report`.
"""
