"""Every use of Flower beyond its public API. Look here first when Flower is upgraded.

`apps` serves the strategies and the ServerApp, and imports on Flower 1.26.1 too. `superlink` and
`supernode` serve deployment and need Flower 1.42, so a command checks the version before it
imports them.
"""
