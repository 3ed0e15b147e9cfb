"""What the installed Flower can do. The strategies need 1.26.1; most else needs a current one."""

from importlib.metadata import version

from fedsight.core.errors import InputError

_CURRENT = "1.42"
_FIRST_WITH_LOCAL_SUPERLINK = "1.27"
DEPLOYED_FLOWER = f"flwr=={_CURRENT}.*"


def has_local_superlink() -> bool:
    """Tell whether `flwr run` simulates through a SuperLink, and not in a child of its own."""
    return _minor(version("flwr")) >= _minor(_FIRST_WITH_LOCAL_SUPERLINK)


def require_current_flower(feature: str) -> None:
    """Refuse a feature on any other Flower than the one whose private names and routes it uses."""
    if _minor(version("flwr")) != _minor(_CURRENT):
        raise InputError(
            f"{feature} needs Flower {_CURRENT}, and this is {version('flwr')}. Install it with: "
            f"pip install 'flwr[simulation]=={_CURRENT}.*'. On Flower 1.26.1 the strategies work, "
            "and so does: flwr run . --federation local-sim"
        )


def _minor(release: str) -> list[int]:
    return [int(number) for number in release.split(".")[:2]]
