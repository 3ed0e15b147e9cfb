"""What the installed Flower can do. The strategies need 1.26.1; most else needs a current one."""

import sys
from importlib.metadata import version

from fedsight.errors import InputError

_CURRENT = "1.42"
_FIRST_WITH_LOCAL_SUPERLINK = "1.27"
DEPLOYED_FLOWER = f"flwr=={_CURRENT}.*"


def has_local_superlink() -> bool:
    """Tell whether `flwr run` simulates through a SuperLink, and not in a child of its own."""
    return _is_at_least(_FIRST_WITH_LOCAL_SUPERLINK)


def require_current_flower(feature: str) -> None:
    """Refuse a feature that the installed Flower is too old for."""
    if not _is_at_least(_CURRENT):
        raise InputError(
            f"{feature} needs Flower {_CURRENT} or newer, and this is {version('flwr')}. Upgrade "
            "with: pip install --upgrade 'flwr[simulation]'. The strategies work as they are, and "
            "on Flower 1.26.1 so does: flwr run . --federation local-sim"
        )


def require_deployable_flower(command: str) -> None:
    """Refuse an old Flower, and warn of a new one: the proxy knows its routes by name."""
    require_current_flower(command)
    if _minor(version("flwr")) > _minor(_CURRENT):
        print(
            f"Warning: {command} is tested with Flower {_CURRENT}, and this is {version('flwr')}. "
            f"If it fails, run: pip install '{DEPLOYED_FLOWER}'",
            file=sys.stderr,
        )


def _is_at_least(release: str) -> bool:
    return _minor(version("flwr")) >= _minor(release)


def _minor(release: str) -> list[int]:
    return [int(number) for number in release.split(".")[:2]]
