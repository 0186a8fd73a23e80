"""Model servers take a set part of "the GPU's" memory, and CUDA reports a container's limit as that total.

Two mistakes follow: a small part left over from sharing by hand, and a part of a burst limit.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from dra_driver.sizes import MIB, format_size, parse_decimal
from dra_driver.wording import comparable

# A server that takes less than this part of its guarantee is wasting the rest.
WASTEFUL_BELOW = Fraction(3, 4)
# Of a command line, which can be a whole script.
LONGEST_COMMAND = 100_000

_USUAL = Fraction(9, 10)
_REFERENCE = re.compile(r"\$\((\w+)\)|\$\{(\w+)\}|\$(\w+)")


@dataclass(frozen=True)
class Server:
    # Matches its image or its command.
    pattern: str
    flag: str
    default: Fraction | None
    variable: str = ""
    # Flags that fix the cache's size in another way.
    overrides: tuple[str, ...] = ()


SERVERS = (
    Server(
        r"vllm-openai|\bvllm serve\b|vllm\.entrypoints",
        "--gpu-memory-utilization",
        _USUAL,
        overrides=("--kv-cache-memory", "--num-gpu-blocks-override"),
    ),
    Server(
        "text-generation-(inference|launcher)", "--cuda-memory-fraction", Fraction(1), "CUDA_MEMORY_FRACTION"
    ),
    Server("sglang", "--mem-fraction-static", None, overrides=("--max-total-tokens",)),
)
# For the API server to match on, in the syntax that Python and RE2 share.
MENTION = "|".join(["vllm", "sglang", "text-generation-", *(each.flag.replace("-", ".") for each in SERVERS)])


@dataclass(frozen=True)
class Sizing:
    """The part of the total that a container's server will take."""

    flag: str
    part: Fraction
    given: bool


@dataclass(frozen=True)
class Allowance:
    """Both in bytes, or both as portions of a GPU."""

    request: int | Fraction
    limit: int | Fraction


def read_sizing(image: str, words: Sequence[str], env: Mapping[str, str]) -> Sizing | None:
    """None if it runs no known server, or its setting cannot be seen from here."""
    line = " ".join(words)[:LONGEST_COMMAND]
    for server in SERVERS:
        if any(re.search(_spellings(flag), line) for flag in server.overrides):
            return None
        given = re.findall(rf"""{_spellings(server.flag)}[\s=\\"']+([^\s"';\\]+)""", line)
        if text := given[-1] if given else env.get(server.variable):
            if reference := _REFERENCE.fullmatch(text):
                text = env.get(reference[reference.lastindex or 0], "")
            try:
                part = parse_decimal(text)
            except ValueError:
                return None
            return Sizing(server.flag, part, given=True) if 0 < part <= 1 else None
        if server.default and re.search(server.pattern, f"{image} {line}"):
            # A file or a variable may hold the setting.
            hidden = "--config" in line or _REFERENCE.search(line) or server.variable in env
            return None if hidden else Sizing(server.flag, server.default, given=False)
    return None


def advise(container: str, sizing: Sizing, allowance: Allowance) -> str | None:
    taken = sizing.part * allowance.limit
    setting = f"{sizing.flag} {float(sizing.part):g}" + ("" if sizing.given else " (the default)")
    right = f"{math.floor(_USUAL * allowance.request / allowance.limit * 100) / 100:g}"

    def shown(amount: int | Fraction) -> str:
        if isinstance(allowance.limit, Fraction):
            return f"{float(amount):.3g} of a GPU"
        return format_size(math.floor(amount) // MIB * MIB)

    if taken > allowance.request:
        return comparable(
            f"container {container}: {setting} sizes its cache from the burst limit, so it holds "
            f"{shown(taken)}, above its guaranteed {shown(allowance.request)}, and a neighbour can evict it: "
            f"remove the limit, or set {right}",
            exact=False,
        )
    if taken < WASTEFUL_BELOW * allowance.request:
        return comparable(
            f"container {container}: {setting} is relative to its fraction and not to the whole GPU, so it "
            f"uses only {shown(taken)} and books {shown(allowance.request)}: set {right}, or request less",
            exact=False,
        )
    return None


def advise_on_slots(container: str, sizing: Sizing) -> str | None:
    """Under a device plugin's time-slicing, a small part was the only way to leave room for others."""
    if sizing.part >= WASTEFUL_BELOW:
        return None
    return (
        f"container {container}: {sizing.flag} {float(sizing.part):g} is relative to its slots and not to "
        f"the whole GPU, so it leaves the rest of them unused: set {float(_USUAL):g}"
    )


def _spellings(flag: str) -> str:
    """vLLM takes underscores too."""
    return "--" + flag.removeprefix("--").replace("-", "[-_]")
