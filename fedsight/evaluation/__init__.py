"""Testing a model without moving an image or a prediction. This needs neither torch nor Flower.

The `task` says what a label is, and turns a site's logits into counts and sums. `site_scores` and
`review` are the messages that carry those. The `assessment` pools them into `figures` with
intervals, and into the `rule` by which the stored model answers.
"""
