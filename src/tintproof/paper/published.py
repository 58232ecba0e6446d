"""The paper's own figures, in percent."""

from functools import cache
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel, TypeAdapter

from tintproof.runtime.reading import read_toml

SCHEMES = ("ccp-fixed", "ccp-variable")


class PublishedAttack(BaseModel):
    mean: float
    deviation: float
    trials: list[float] = []


class PublishedRun(BaseModel):
    clean: float
    attacks: dict[str, PublishedAttack]


# By data set, then model, then defense.
Published = dict[str, dict[str, dict[str, PublishedRun]]]


@cache
def published() -> Published:
    return TypeAdapter(Published).validate_python(read_toml(Path(__file__).with_name("published.toml")))


def relative_change(before: float, after: float) -> float | None:
    return (after - before) / before * 100 if before else None


def headline() -> tuple[float, float]:
    """The abstract's drop under CCP and gain from the defense: relative, over nine models and both schemes."""
    models = [runs for by_model in published().values() for runs in by_model.values()]
    triples = [
        (runs["none"].clean, runs["none"].attacks[scheme].mean, runs["ccp"].attacks[scheme].mean)
        for runs in models
        for scheme in SCHEMES
    ]
    drop = fmean(1 - attacked / clean for clean, attacked, _ in triples)
    gain = fmean(defended / attacked - 1 for _, attacked, defended in triples)
    return drop * 100, gain * 100
