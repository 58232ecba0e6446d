"""What an audit gathers besides rows. Tallies add up to the same in any order."""

from collections import Counter

from pydantic import BaseModel, Field

from tintproof.auditing.gallery import Kept, merged

Levels = list[list[int]]


class Tally(BaseModel):
    units: set[int] = Field(default_factory=set)
    counts: Counter[str] = Field(default_factory=Counter)
    # For each attack, how many values fall in each range of levels: when clean, and after each strength.
    before: dict[str, Levels] = Field(default_factory=dict)
    after: dict[str, dict[int, Levels]] = Field(default_factory=dict)
    examples: dict[str, Kept] = Field(default_factory=dict)

    def add(self, other: "Tally") -> None:
        self.units |= other.units
        self.counts.update(other.counts)
        for key, levels in other.before.items():
            self.before[key] = _sum(self.before.get(key), levels)
            strengths = self.after.setdefault(key, {})
            for strength, after in other.after[key].items():
                strengths[strength] = _sum(strengths.get(strength), after)
        for key, kept in other.examples.items():
            self.examples[key] = merged(self.examples.get(key, {}), kept)


def _sum(one: Levels | None, other: Levels) -> Levels:
    return [list(map(sum, zip(*planes, strict=True))) for planes in zip(one, other, strict=True)] if one else other
