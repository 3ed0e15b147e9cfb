"""What a run shows its server, in words for the operator and for a site's administrator."""

from fedsight.config import Settings


def what_the_server_sees(settings: Settings, training_sites: int | None = None) -> str:
    """Return a few sentences. A site that is asked for its approval does not know the others."""
    if not settings.secure_aggregation:
        flag = settings.obstacle_to_masks
        cause = f"Masks cannot serve under {flag}" if flag else "Masks are off"
        sent = "summary" if settings.one_shot else "sums and updates"
        return f"{cause}, so the server sees each site's own {sent}."
    sentences = ["The sites mask their sums and updates, so the server sees only the totals."]
    if training_sites in (2, None):
        start = "As" if training_sites else "If"
        sentences.append(f"{start} only two sites train, each can work out the other's part.")
    if settings.keeps_equal_weights:
        sentences.append("The sites keep equal weights, since changing them would give sums away.")
    return " ".join(sentences)
