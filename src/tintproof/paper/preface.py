"""The study's results in a few sentences, and what a reader must know before its tables."""

from collections.abc import Iterator

from tintproof.data.imageset import ImageSet
from tintproof.paper.pairs import FROM_SCRATCH, TRAINED, Pair, Pairs
from tintproof.paper.published import headline
from tintproof.paper.study import study
from tintproof.report.schema import Summary
from tintproof.report.wording import percent

_ATTACK = "ccp-variable"
_NEARLY_ALL = 0.98  # A few unreadable or stray files do not make a subset.


def preface(dataset: str, budget: str, pairs: Pairs, training: ImageSet) -> Summary:
    described, (drop, gain) = study().datasets[dataset], headline()
    details = [
        *(line for defense in pairs for pair in pairs[defense] for line in _outcome(pair, TRAINED[defense])),
        f"Ours trained on {len(training):,} images in {len(training.present_classes)} classes. "
        f"The whole training set has {described.images[0]:,} in {described.classes}.",
        *_about_missing_weights(pairs),
        *study().budgets[budget].remarks,
        *described.remarks,
        "The paper gives no code or strength for its one-pixel and adversarial attacks. They stand beside our "
        "random pixel and our noise, which they resemble, and the real searches are listed too.",
        f"Over its nine models, the paper's own tables give a mean drop of {drop:.1f}% under CCP, and a mean gain "
        f"of {gain:.1f}% from training with it. Both are relative.",
    ]
    closing = "Accuracies are in percent, with 95% intervals. Tables and figures are numbered as in the paper."
    subject = f"a subset of {described.title}" if subset_warning(dataset, training) else described.title
    return Summary("unclear", f"The CCP study on {subject}, at the {budget} budget", details, closing)


def subset_warning(dataset: str, training: ImageSet) -> str | None:
    described, classes = study().datasets[dataset], len(training.present_classes)
    if classes >= described.classes and len(training) >= _NEARLY_ALL * described.images[0]:
        return None
    return (
        f"Measured on a subset ({classes} of {described.classes} classes, {len(training):,} training images), "
        "so the figures cannot be compared with the paper's"
    )


def _about_missing_weights(pairs: Pairs) -> Iterator[str]:
    if any(pair.title.endswith(FROM_SCRATCH) for pair in pairs["none"]):
        yield f"The models marked {FROM_SCRATCH} should start from ImageNet weights, which could not be fetched."


def _outcome(pair: Pair, trained: str) -> Iterator[str]:
    if report := pair.measured:
        clean, attacked = (percent(each.accuracy or 0) for each in (report.clean, report.attacks[_ATTACK]))
        yield (
            f"{pair.title} {trained} scores {clean} clean and {attacked} under CCP. "
            f"Published: {pair.paper.clean:.1f}% and {pair.paper.attacks[_ATTACK].mean:.1f}%."
        )
        yield from (f"Its audit is in doubt: {finding.message}" for finding in report.findings if finding.serious)
