"""Numbers and names as sentences and tables write them."""

from collections.abc import Mapping
from pathlib import PurePosixPath

from fedsight.core.errors import listed

NOTHING = "–"


def percent(share: float | None) -> str:
    """Return a share with one decimal, which is never rounded to none or to all."""
    if share is None:
        return NOTHING
    return f"{min(max(share, 0.001), 0.999):.1%}" if 1e-9 < share < 1 - 1e-9 else f"{share:z.0%}"


def shares(by_class: Mapping[str, float]) -> str:
    """Return the classes' shares, the largest first."""
    ranked = sorted(by_class, key=by_class.__getitem__, reverse=True)
    return listed((f"{percent(by_class[name])} {quoted(name)}" for name in ranked), most=12)


def points(difference: float) -> str:
    """Return a difference of shares in percentage points, with its sign."""
    return f"{100 * difference:+z.1f}".replace("-", "−")


def decimal(value: float | None, places: int = 3) -> str:
    """Return a number to some decimal places."""
    return NOTHING if value is None else f"{value:z.{places}f}".replace("-", "−")


def shortest(value: float) -> str:
    """Return a round number with no more digits than it has."""
    return f"{value:zg}".replace("-", "−")


def threshold_text(confidence: float) -> str:
    """Return a threshold with three digits that matter, however near it is to 0 or to 1."""
    return f"{confidence:.3g}" if confidence < 0.5 else f"{1 - float(f'{1 - confidence:.3g}'):.15g}"


def count(number: float | None) -> str:
    """Return a number of images, which is a fraction if it is a mean over sites."""
    if number is None:
        return NOTHING
    return "<0.1" if 0 < number < 0.05 else f"{number:,.1f}".removesuffix(".0")


def counted(number: int, singular: str, plural: str = "") -> str:
    """Return a number with its noun."""
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


def size(num_bytes: int | None) -> str:
    """Return a size in decimal units."""
    if not num_bytes:
        return NOTHING
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("KB", 1e3)):
        if num_bytes >= scale:
            return f"{num_bytes / scale:,.1f} {unit}"
    return f"{num_bytes} B"


def quoted(name: str) -> str:
    """Return a name that stands out in a sentence."""
    return f"“{name}”"


def setting(value: object) -> str:
    """Return a setting's value. Of a path only the last part is shown, as the page is shared."""
    if isinstance(value, list):
        return ", ".join(map(setting, value)) or "none"
    if isinstance(value, str):
        return PurePosixPath(value).name if value.removeprefix("hf:").startswith("/") else value
    return str(value).lower()
