"""The mathematics, as pure functions on arrays, with no Flower, torch or settings.

`ga` is the rule of Generalization Adjustment, and `fedq` is FedQ. `discriminant` is the closed-form
head, and `adaptation` and `own_head` fit a shared head to one site.
"""
