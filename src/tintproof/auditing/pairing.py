"""Which task a model and its data make together, and which output each of the data's classes is."""

from tintproof.data.imageset import ImageSet
from tintproof.data.labels import LabelRules, with_delimited_labels
from tintproof.errors import InputError
from tintproof.models.classifier import Classifier
from tintproof.models.loading import load_model
from tintproof.tasks import CLASSIFICATION, DETECTION, EMBEDDING, MULTI_LABEL

_LABELS_IN_WORDS = {"one class": "one class for each image", "sets": "several labels for an image", "boxes": "boxes"}
# What each task's model is called, and the labels that it takes.
_TASKS = {
    CLASSIFICATION.name: ("a classifier", "one class"),
    EMBEDDING.name: ("an embedding model", "one class"),
    MULTI_LABEL.name: ("a multi-label model", "sets"),
    DETECTION.name: ("a detector", "boxes"),
}


def paired(model: Classifier, images: ImageSet) -> tuple[Classifier, ImageSet]:
    """The model with its task settled, and the images with their labels as that task reads them."""
    if model.task.name in (CLASSIFICATION.name, MULTI_LABEL.name):
        images = with_delimited_labels(images, model.class_spellings())
    if model.task_source is None:
        model = _with_the_likely_task(model, images)
    called, wanted = _TASKS[model.task.name]
    could_be_sets = (images.label_kind, wanted) == ("one class", "sets")
    if could_be_sets and model.task_source == "your settings":
        images = images.with_label_sets()
    if images.label_kind not in (None, wanted):
        remedy = "If no other class applies, pass --task multi-label" if could_be_sets else "Give data of its kind"
        raise InputError(
            f"{model.name} is {called}, by {model.task_source or 'its outputs'}, but "
            f"{images.source} has {_LABELS_IN_WORDS[str(images.label_kind)]}. {remedy}, or pass --no-labels."
        )
    return model, images


def class_matches(model: Classifier, outputs: int, images: ImageSet, rules: LabelRules) -> dict[str, int]:
    """An embedding model has no classes, so the data's own are numbered."""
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
