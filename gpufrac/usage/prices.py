"""The price of an hour of each model of GPU, from a small YAML file."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml

from dra_driver.documents import DocumentError, compose_documents, entries, line_of, read_text
from dra_driver.errors import GpufracError

_LARGEST_FILE = 1 << 16
_EXAMPLE = "write it like {currency: USD, perGpuHour: {H100: 3.50}}"


@dataclass(frozen=True)
class Prices:
    currency: str
    # By the product's name, as the driver gives it.
    per_hour: Mapping[str, float]


@dataclass(frozen=True)
class PriceList:
    name: str
    currency: str
    per_hour: Mapping[str, float]

    def of(self, products: Iterable[str]) -> Prices:
        """Raises GpufracError unless each has one price."""
        found = {product: self._price(product) for product in sorted(products)}
        if missing := [product for product, price in found.items() if price is None]:
            raise GpufracError(
                f"{self.name} has no price for {', '.join(missing)}: add a line such as "
                f'"{missing[0]}: 2.50" under perGpuHour'
            )
        return Prices(self.currency, {product: price or 0.0 for product, price in found.items()})

    def _price(self, product: str) -> float | None:
        """That of the entry with the most words, all of them the product's. So A10 is no A100."""
        fitting = [model for model in self.per_hour if _words(model) <= _words(product)]
        most = max((len(_words(model)) for model in fitting), default=0)
        best = [model for model in fitting if len(_words(model)) == most]
        if len({self.per_hour[model] for model in best}) > 1:
            raise GpufracError(
                f"in {self.name}, {best[0]} and {best[1]} could both be {product}: price its whole name"
            )
        return self.per_hour[best[0]] if best else None


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z0-9]+", name.lower())) - {"nvidia"}


def load_prices(path: Path) -> PriceList:
    """Raises DocumentError."""
    name = str(path)
    documents = compose_documents(read_text(path, name=name, limit=_LARGEST_FILE), name=name)
    if len(documents) != 1 or not isinstance(documents[0], yaml.MappingNode):
        raise DocumentError(name, None, f"this is not one list of prices: {_EXAMPLE}")
    fields: dict[str, yaml.Node] = {}
    for text, (key, value) in entries(documents[0]).items():
        if (field := text.strip().lower()) not in ("currency", "pergpuhour") or field in fields:
            raise DocumentError(name, line_of(key), f"{text[:64]!r} is unknown or repeated: {_EXAMPLE}")
        fields[field] = value
    currency, models = fields.get("currency"), fields.get("pergpuhour")
    if not currency or not re.fullmatch("[A-Z]{3}", code := str(currency.value).strip().upper()):
        raise DocumentError(
            name, line_of(currency or documents[0]), "give currency as a code, such as USD or EUR"
        )
    if not isinstance(models, yaml.MappingNode):
        raise DocumentError(
            name, line_of(models or documents[0]), f"perGpuHour must list the models: {_EXAMPLE}"
        )
    per_hour = {}
    for model, (key, value) in entries(models).items():
        if not _words(model):
            raise DocumentError(name, line_of(key), f"{model[:64]!r} names no model: write one such as H100")
        try:
            per_hour[model] = price = float(value.value)
        except (TypeError, ValueError):
            price = math.nan
        if not 0 <= price < 1e12:
            problem = (
                f"the price of {model[:64]} must be 0 or more, with no currency sign or comma, such as 2.50"
            )
            raise DocumentError(name, line_of(value), problem)
    return PriceList(name, code, per_hour)
