"""What a report says about where its figures came from."""

from collections.abc import Mapping
from itertools import chain

from tintproof.auditing.journal import State
from tintproof.data.imageset import ImageSet
from tintproof.models.classifier import Classifier
from tintproof.report.record import DataInfo, EngineInfo, ModelInfo
from tintproof.runtime.ranks import Ranks


def model_info(model: Classifier, outputs: int, matches: Mapping[str, int]) -> ModelInfo:
    return ModelInfo(
        name=model.name,
        fingerprint=model.fingerprint(),
        preprocessing=model.preprocessing.model_dump(mode="json"),
        preprocessing_text=str(model.preprocessing),
        shield=model.shield is not None,
        classes=model.class_titles(outputs, matches),
    )


def data_info(images: ImageSet, fingerprint: str, matches: Mapping[str, int]) -> DataInfo:
    return DataInfo(
        source=images.source,
        split=images.split,
        fingerprint=fingerprint,
        passed_over=dict(images.passed_over),
        unreadable=dict(images.unreadable),
        class_matches=dict(matches),
    )


def engine_info(state: State) -> EngineInfo:
    counts = {name: state.tally.counts[name] for name in ("screened", "rescored", "overruled")}
    return EngineInfo(name=state.tuning.engine, close_margin=state.tuning.close_margin, **counts)


def shared_fingerprint(images: ImageSet, ranks: Ranks) -> str:
    """Each rank reads only its share of the files."""
    digests = list(images.take(ranks.share(range(len(images)))).digests())
    return images.fingerprint_from(chain.from_iterable(ranks.gather(digests)))
