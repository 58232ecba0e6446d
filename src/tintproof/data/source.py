"""Data that has been recognized, but of which no split is listed yet."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

from tintproof.data.imageset import ImageSet
from tintproof.data.splits import Role, main_splits, qualifier_of, role_of
from tintproof.errors import InputError, some
from tintproof.tasks.base import LabelKind


@dataclass(frozen=True)
class Source:
    """`list_split` takes one of `splits`, or None where there are none."""

    name: str
    splits: Collection[str]
    list_split: Callable[[str | None], ImageSet]
    with_masks: "Source | None" = None  # The same data as a segmenter needs it, if this is not.

    def images(self, split: str | None, prefer: Iterable[Role] = ()) -> ImageSet:
        """Without `split`, take the only one, or else the one for the first role in `prefer`."""
        if not self.splits:
            if split:
                raise InputError(f"{self.name} has no split '{split}'. Leave out --split to use all of it.")
            return self.list_split(None)
        if split:
            chosen = self._called(split)
        else:
            chosen = next(iter(self.splits)) if len(self.splits) == 1 else self.split_for(prefer)
        if chosen is None:
            problem = f"has no split '{split}'" if split else "has several splits"
            raise InputError(f"{self.name} {problem}. Pass --split with one of {some(sorted(self.splits), 10)}.")
        return self.list_split(chosen)

    def split_for(self, roles: Iterable[Role]) -> str | None:
        for role in roles:
            names = sorted(name for name in main_splits(self.splits) if role_of(name) == role)
            if len(names) > 1:
                raise InputError(f"{self.name} has several {role} splits ({some(names)}). Choose one with --split.")
            if names:
                return names[0]
        return None

    def changed(self, change: Callable[[ImageSet], ImageSet]) -> "Source":
        with_masks = self.with_masks and self.with_masks.changed(change)
        return replace(self, list_split=lambda split: change(self.list_split(split)), with_masks=with_masks)

    def labeled_with(self, kind: LabelKind) -> "Source":
        return self.with_masks if kind == "masks" and self.with_masks else self

    def _called(self, wanted: str) -> str | None:
        """`val` also finds `Validation` or `seg_val`, if that is the only one."""
        if wanted in self.splits:
            return wanted
        role = role_of(wanted)
        return self.split_for([role]) if role and not qualifier_of(wanted) else None
