"""What a model and its data make together: the task, which output each class is, and the images to audit on."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tintproof.data.batches import signatures_in, without_unreadable
from tintproof.data.imageset import ImageSet, Indices
from tintproof.data.labels import LabelRules, model_labels, with_delimited_labels
from tintproof.data.source import Source
from tintproof.data.splits import FOR_EVALUATION, role_of
from tintproof.duplicates import among, duplicate_sets, with_groups
from tintproof.errors import InputError
from tintproof.models.classifier import Classifier
from tintproof.models.loading import load_model
from tintproof.models.zero_shot import ZeroShot
from tintproof.options import Running, Selection
from tintproof.report.findings import NOTABLE_SHARE
from tintproof.report.schema import MOST_PORTRAITS
from tintproof.runtime.devices import pick_device
from tintproof.runtime.ranks import Ranks
from tintproof.tasks import CLASSIFICATION, EMBEDDING, MULTI_LABEL

_LABELS_IN_WORDS = {"one class": "one class for each image", "sets": "several labels for an image"}


class Sample(NamedTuple):
    """The images of an audit."""

    images: ImageSet
    matches: dict[str, int]  # From the data's class names to the model's outputs.
    outputs: int
    available: int  # How many it could have had, without a limit.
    is_training_split: bool
    is_scored: NDArray[np.bool_]
    related: Indices | None  # For an embedding: the same number for images that are no match for each other.


class Sampler(NamedTuple):
    selection: Selection
    rules: LabelRules
    running: Running
    ranks: Ranks

    def sample(self, model: Classifier, source: Source, most: int | None, held_out: bool) -> tuple[Classifier, Sample]:
        """With `held_out`, images that tintproof trained or chose the model on are left out, if enough remain."""
        source = source.labeled_with(model.task.label_kind)
        for split in self._splits(source) if held_out and model.training_images is not None else ():
            settled, sample = self._of_split(model, source, split, most, held_out=True)
            if len(sample.images) > MOST_PORTRAITS:
                return settled, sample
        return self._of_split(model, source, self.selection.split, most, held_out=False)

    def _of_split(
        self, model: Classifier, source: Source, split: str | None, most: int | None, held_out: bool
    ) -> tuple[Classifier, Sample]:
        model, everything = paired(model, source.images(split, FOR_EVALUATION))
        outputs = model.working_copy(pick_device(self.running.device)).count_outputs()
        # Matched on the whole set, so that a sample neither hides a wrong name nor narrows the classes.
        matches = class_matches(model, outputs, everything, self.rules)
        images = everything.sample(self.selection.limit, self.running.seed).sample(most, self.running.seed)
        beyond_the_limit = len(everything) - len(images)
        if self.selection.skip_unreadable:
            images = without_unreadable(images, self.running.workers, self.running.progress, self.ranks)
        images = self._unseen(model, images) if held_out else images
        related, is_scored = self._queries(model, images, matches)
        has_other_splits = any(role_of(name) in FOR_EVALUATION for name in source.splits)
        is_training_split = has_other_splits and role_of(images.split or "") == "training"
        available = beyond_the_limit + int(is_scored.sum())
        return model, Sample(images, matches, outputs, available, is_training_split, is_scored, related)

    def _splits(self, source: Source) -> Iterator[str | None]:
        """`harden` chooses on the validation split, and leaves the test split unseen."""
        yield self.selection.split
        if self.selection.split is None and source.split_for(["validation"]) and (test := source.split_for(["test"])):
            yield test

    def _unseen(self, model: Classifier, images: ImageSet) -> ImageSet:
        assert model.training_images is not None
        signatures = signatures_in(images, model.preprocessing.geometry(), self.running, self.ranks)
        is_seen = among(signatures, model.training_images)
        return images if is_seen.mean() <= NOTABLE_SHARE else images.keeping((~is_seen).tolist(), "seen in training")

    def _queries(
        self, model: Classifier, images: ImageSet, matches: dict[str, int]
    ) -> tuple[Indices | None, NDArray[np.bool_]]:
        """An embedding must find another image than a copy of the query. One that has no such match is not scored."""
        everything = np.ones(len(images), bool)
        if not model.task.needs_gallery or not len(images):
            return None, everything
        copies = duplicate_sets(signatures_in(images, model.preprocessing.geometry(), self.running, self.ranks))
        if (labels := model_labels(images, matches)) is None:
            return copies, everything
        related = with_groups(copies, images.groups) if images.groups else copies
        distinct = np.unique(np.column_stack([labels, related]), axis=0)
        has_a_match = np.bincount(distinct[:, 0])[labels] > 1
        if not has_a_match.any():
            raise InputError(
                f"Each class of {images.source} has only one image, once copies and groups count as one, so there "
                "is no match to find. Give more images of each class, or pass --no-labels."
            )
        return related, has_a_match


def paired(model: Classifier, images: ImageSet) -> tuple[Classifier, ImageSet]:
    """The model with its task settled, and the images with their labels as that task reads them."""
    if isinstance(model.network, ZeroShot) and model.classes is None:
        if len(images.class_names) < 2:
            raise InputError(f"{model.name} needs the names of the classes. Pass --classes, or data with labels.")
        arguments, model = model.arguments, load_model(model, classes=images.class_names)
        model.arguments = arguments
    if model.task.name in (CLASSIFICATION.name, MULTI_LABEL.name):
        images = with_delimited_labels(images, model.class_spellings())
    if model.task_source is None:
        model = _with_the_likely_task(model, images)
    called, wanted = model.task.called, model.task.label_kind
    could_be_sets = (images.label_kind, wanted) == ("one class", "sets")
    if could_be_sets and model.task_source == "your settings":
        images = images.with_label_sets()
    if images.label_kind not in (None, wanted):
        remedy = "If no other class applies, pass --task multi-label" if could_be_sets else "Give data of its kind"
        labels = _LABELS_IN_WORDS.get(str(images.label_kind), images.label_kind)
        raise InputError(
            f"{model.name} is {called}, by {model.task_source or 'its outputs'}, but "
            f"{images.source} has {labels}. {remedy}, or pass --no-labels."
        )
    return model, images


def class_matches(model: Classifier, outputs: int, images: ImageSet, rules: LabelRules) -> dict[str, int]:
    """An embedding model has no classes, so the data's own are numbered. Masks hold the model's numbers."""
    if images.masks:
        return {str(number): number for number in range(outputs)}
    if not model.task.needs_gallery:
        return rules.match(images, model.class_spellings(), outputs)
    names = rules.own_classes(images)
    numbers = {name: number for number, name in enumerate(sorted(set(names.values())))}
    return {name: numbers[meant] for name, meant in names.items()}


def _with_the_likely_task(model: Classifier, images: ImageSet) -> Classifier:
    """A row of scores could be a classifier's, a multi-label model's or an embedding."""
    hint = model.task_hint if images.label_kind is None else None
    if hint == EMBEDDING.name:
        raise InputError(
            f"{model.name} names no classes, and has as many outputs as an embedding usually does. "
            "Say which it is, with --task embedding, --task classification or --task multi-label."
        )
    if images.label_kind != "sets" and hint != MULTI_LABEL.name:
        return model
    settled = load_model(model, task=MULTI_LABEL.name)
    settled.arguments = model.arguments
    return settled
