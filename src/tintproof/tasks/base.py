"""What every task is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tintproof.errors import InputError, some

if TYPE_CHECKING:
    from torch import Tensor

NO_ANSWER = -1  # The class where a model's outputs were NaN.
# One class has turned into another if this share of its images have, and at least so many.
TURNED_SHARE, FEWEST_TURNED = 0.4, 4

Answers = NDArray[Any]  # One for each image along the first axis: a class, or an array of the task's own shape.
LabelKind = Literal["one class", "sets", "boxes", "masks"]
Numbers = NDArray[np.int64]
Weights = NDArray[np.float64]  # `(samples, images)`: how often each bootstrap sample holds each image.

Outputs = Literal["logits", "probabilities"]
_SCORE_KEYS = ("logits", "out", "output", "scores", "probs", "probabilities")


class ByClass(NamedTuple):
    """A score `(samples, classes)`, NaN where a sample lacks the class, and which images `(N, classes)` have each."""

    classes: NDArray[np.int64]
    scores: NDArray[np.float64]
    members: NDArray[np.bool_]


class Mistakes(NamedTuple):
    """Counts `(N, classes)` of what a program would get from the model, once thresholds have been applied."""

    expected: NDArray[np.int32]
    missed: NDArray[np.int32]
    extra: NDArray[np.int32]

    @property
    def hits_twice(self) -> NDArray[np.int32]:
        """F1 is this over `chances`."""
        return 2 * (self.expected - self.missed)

    @property
    def chances(self) -> NDArray[np.int32]:
        return 2 * self.expected - self.missed + self.extra

    def turned_class(self) -> tuple[int, int] | None:
        """A class, and the one that takes its place in much of its images."""
        is_lost, is_gained = 2 * self.missed > self.expected, 2 * self.extra > self.missed.max(1, initial=0)[:, None]
        turns = is_lost.T.astype(np.int64) @ is_gained
        np.fill_diagonal(turns, 0)
        turns *= turns >= np.maximum(FEWEST_TURNED, TURNED_SHARE * (self.expected > 0).sum(0))[:, None]
        return divmod(int(turns.argmax()), len(turns)) if turns.any() else None

    def micro_f1(self, weights: Weights) -> NDArray[np.float64]:
        return np.asarray(weights @ self.hits_twice.sum(1) / (weights @ self.chances.sum(1)).clip(min=1))


class Outline(NamedTuple):
    """A box to draw, as shares of the image's sides."""

    box: list[float]
    label: int
    is_changed: bool


class Overlay(NamedTuple):
    """A mask to draw, `(H, W)`, and which of its pixels differ from the clean one's."""

    classes: NDArray[np.int64]
    changed: NDArray[np.bool_]


class Task(ABC):
    """Each method gives one value for each image, unless it says otherwise.

    A target is what an image's answer must stay, under a shift or a search. `targets` makes it from the clean outputs.
    """

    name: ClassVar[str]
    called: ClassVar[str]  # Its model, as in "a detector".
    score_name: ClassVar[str]
    label_kind: ClassVar[LabelKind] = "one class"
    # Whether a program would apply thresholds to the answers, which the score does not.
    has_thresholds: ClassVar[bool] = False
    # What a flip is, to follow "An answer has changed if".
    meaning_of_a_flip: ClassVar[str]
    # Empty where an answer is one class, and the score the share of right ones. Otherwise `by_class` scores them.
    answer_shape: ClassVar[tuple[int, ...]] = ()
    # Whether an answer depends on the clean outputs for all images, which `among` is then given.
    needs_gallery: ClassVar[bool] = False
    # Those `further_figures` that count no failures, so that their intervals need no room for unseen ones.
    amounts: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def predict(self, outputs: Tensor, targets: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def confidence(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """How sure the model is of its answer, in 0..1."""

    @abstractmethod
    def keeps(self, answers: Answers, targets: Answers) -> NDArray[np.bool_]:
        """Whether each answer is still its target, or still another answer."""

    @abstractmethod
    def margin(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """How far the outputs are from losing the target. Below zero, they have lost it."""

    @abstractmethod
    def divergence(self, outputs: Tensor, teacher: Tensor) -> Tensor:
        """The loss for differing from another model's outputs."""

    @abstractmethod
    def in_words(self, answer: Any, target: Any, titles: Sequence[str]) -> str:
        """One image's answer, as a gallery shows it."""

    def read_outputs(self, result: Any, size: Sequence[int], name: str | None) -> Tensor:
        """The scores in whatever a network returned for inputs of this size. `name` chooses among several."""
        return scores_in(result, name)

    def as_logits(self, scores: Tensor, kind: Outputs | None) -> Tensor:
        return scores

    def comparable(self, outputs: Tensor) -> Tensor:
        """`(N, D)`, which two copies of one model give alike."""
        return self.reduced(outputs).flatten(1)

    def targets(self, outputs: Tensor, labels: Tensor | None, positions: NDArray[np.int64]) -> Tensor:
        """`positions` are the images' places in the gallery, if the task has one."""
        return self.predict(outputs)

    def among(self, gallery: Tensor, classes: Numbers | None = None, related: Numbers | None = None) -> Task:
        """Images with the same number in `related` are copies of each other, or of one group."""
        return self

    def loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0) -> Tensor:
        return -self.margin(outputs, targets)

    def as_vectors(self, outputs: Tensor) -> Tensor:
        """`(N, D)`, close together for images in which the model sees the same."""
        return outputs

    def outlines(self, answer: Any, other: Any) -> list[Outline] | None:
        """Those of one image's answer, set against another answer for it. None if the task has no such thing."""
        return None

    def overlay(self, outputs: Tensor, clean: Tensor) -> Overlay | None:
        """That of one image's outputs, given its target. None if the task has no such thing."""
        return None

    def change(self, answers: Answers, clean: Answers) -> NDArray[Any]:
        """How much of each answer has changed, in 0..1. The flip rate is its mean."""
        return ~self.keeps(answers, clean)

    def reduced(self, outputs: Tensor) -> Tensor:
        """Of one size for all images, and small enough to keep many."""
        return outputs

    def truths(self, clean: Answers) -> list[Answers] | None:
        """What rows store in place of labels that are too large for them."""
        return None

    def unanswered(self, answers: Answers) -> NDArray[np.bool_]:
        if not self.answer_shape:
            return np.equal(answers, NO_ANSWER)
        return np.asarray(np.isnan(answers).reshape(len(answers), -1).any(1))

    def by_class(self, answers: Answers, labels: Answers, weights: Weights) -> ByClass:
        """Where answers are not one class each, the score is the mean of these."""
        raise NotImplementedError

    def score(self, answers: Answers, labels: Any) -> float:
        """The mean of `by_class`, without an interval."""
        labels = labels if self.label_kind == "boxes" else np.asarray(labels)
        return float(np.nan_to_num(self.by_class(answers, labels, np.ones((1, len(answers)))).scores.mean()))

    def mistakes(self, answers: Answers, clean: Answers, labels: Answers | None) -> Mistakes:
        """Without labels, the clean answers are what is expected."""
        truths = clean if labels is None else labels
        classes = np.arange(max(answers.max(), truths.max()) + 1)
        expected, said = truths[:, None] == classes, answers[:, None] == classes
        return Mistakes(*(each.astype(np.int32) for each in (expected, expected & ~said, said & ~expected)))

    def further_figures(
        self, answers: Answers, clean: Answers, confidences: Answers, labels: Answers | None, weights: Weights
    ) -> dict[str, NDArray[np.float64]]:
        """By name, each with a value for every bootstrap sample."""
        return {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Task:
        """A task never changes, so copies of a model share theirs."""
        return self

    def on_their_own(self, outputs: Tensor) -> tuple[Task, Tensor]:
        """The task and the targets for a few clean outputs outside of an audit."""
        task = self.among(outputs.detach())
        return task, task.targets(outputs.detach(), None, np.arange(len(outputs)))


def title_of(output: int, titles: Sequence[str]) -> str:
    if output == NO_ANSWER:
        return "no answer"
    return titles[output] if output < len(titles) else f"class {output}"


def scores_in(result: Any, name: str | None = None) -> Tensor:
    """The scores `(N, K)` in a tensor, a mapping or a tuple. Without a `name`, they are a tuple's first item."""
    if isinstance(result, tuple | list) and name is not None:
        result = result._asdict() if hasattr(result, "_asdict") else dict(enumerate(result))
    if isinstance(result, Mapping):
        return scores_in(result[_score_key(list(result), name)])
    if isinstance(result, tuple | list) and result:
        return scores_in(result[0])
    if not hasattr(result, "requires_grad"):
        raise InputError(f"The model must return logits (images, classes), not a {type(result).__name__}.")
    scores: Tensor = result
    if scores.ndim == 4 and scores.shape[2:] == (1, 1):
        return scores.flatten(1)
    return scores[:, None] if scores.ndim == 1 else scores


def _score_key(keys: list[Any], name: str | None) -> Any:
    if name is None:
        found = ["logits"] if "logits" in keys else [key for key in keys if key in _SCORE_KEYS] or keys
    else:
        found = [key for key in keys if key == name] or [key for at, key in enumerate(keys) if str(at) == str(name)]
    if len(found) != 1:
        raise InputError(f"The model returns {some(keys)}. Say which holds the class scores with --output-name.")
    return found[0]
