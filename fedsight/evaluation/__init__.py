"""Testing a model without moving an image or a prediction. This needs neither torch nor Flower.

A site reduces its logits to counts and sums, and the server pools those into figures with
intervals. `site_scores` and `review` are the two messages that do so, and `figures` is the result.
`rule` makes the answers that are counted, and `calibration` fits their confidences.
`roc` and `operating_point` set a threshold for one class, and count at it.
"""
