"""The mathematics, as pure functions on arrays, with no Flower, torch or settings.

The two papers are in `ga` and `fedq`. `discriminant` is the closed-form head of a `ga` run, and
`adaptation` fits either method's shared head to one site. Both methods build on `moments` and
`linalg`. `fixed_point` turns arrays into the integers that secure aggregation adds.
"""
