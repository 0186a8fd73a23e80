"""How --gpu names a GPU, for both selftests."""


def is_named(wanted: str | None, uuid: str, index: int, node: str | None = None) -> bool:
    """By its index, its UUID or the start of that; in a cluster also by its node, or as NODE/either."""
    if wanted is None:
        return True
    text = wanted.strip().lower()
    if node and text == node:
        return True
    text = text.removeprefix(f"{node}/")
    return text == str(index) or (len(text) > len("gpu-") and uuid.lower().startswith(text))
