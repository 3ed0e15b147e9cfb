"""Every use of Flower beyond its public API. Look here first when Flower is upgraded.

`apps` serves the strategies and the ServerApp, and imports on Flower 1.26.1 too. `deployment`
talks to a SuperLink and a SuperNode, and needs Flower 1.42: check the version before importing it.
"""
