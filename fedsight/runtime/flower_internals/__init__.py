"""The uses of Flower beyond its public API. Look here first when Flower is upgraded.

`messages` and `secagg` serve the apps, and work on Flower 1.26.1 too. The others need Flower 1.42,
so a command checks the version before it imports them. The strategies must not depend on this
package, and have a few such uses of their own, in `strategies/flower_internals.py`.
"""
