"""Train one image classifier across sites that cannot pool their images.

The public interface is `fedsight.load`, `fedsight.strategies`, `fedsight.ga`, `fedsight.fedq`, the
`fedsight` command and the run-config keys. Every other module is internal.
"""

from typing import TYPE_CHECKING

__all__ = ["Classifier", "load"]

if TYPE_CHECKING:
    from fedsight.runs.classifier import Classifier, load
else:

    def __getattr__(name: str) -> object:
        # These two need torch, which `import fedsight` must not load.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from fedsight.runs import classifier

        return getattr(classifier, name)
