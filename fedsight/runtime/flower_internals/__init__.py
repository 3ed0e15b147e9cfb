"""Every use of Flower beyond its public API. Look here first when Flower is upgraded.

`apps` and `secagg` serve the strategies and the apps, and work on Flower 1.26.1 too. The others
serve deployment and need Flower 1.42, so a command checks the version before it imports them.
"""
