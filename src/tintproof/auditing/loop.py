"""The judging loop: classify clean, attack, classify again, record."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path

import numpy as np

from tintproof.auditing.gallery import Gallery, Seen
from tintproof.auditing.judge import Judge
from tintproof.auditing.plan import Plan
from tintproof.batch import Batch
from tintproof.report.record import AttackResult, CleanResult
from tintproof.report.rows import CLEAN, RowReader, RowWriter
from tintproof.report.scoring import score_attack, score_clean
from tintproof.runtime.progress import Progress
from tintproof.runtime.randomness import Draws


def measure(
    judge: Judge, batches: Iterable[Batch], plans: Mapping[str, Plan], seed: int, path: Path, progress: Progress
) -> tuple[CleanResult, dict[str, AttackResult]]:
    """Run every plan on each batch while it is decoded, write the rows to `path`, and score them."""
    galleries = {key: Gallery(seed, key, judge.class_titles) for key in plans}
    with closing(RowWriter(path)) as writer:
        for batch in batches:
            labels = None if batch.labels is None else batch.labels.numpy()
            pixels = batch.pixels.to(judge.device)
            clean = Seen(pixels, judge(pixels))
            no_trials, no_parameters = np.zeros(len(batch), np.int64), np.empty(0, np.float32)
            writer.add(CLEAN, no_trials, batch.ids, labels, *clean.answers, no_parameters)
            progress.advance(len(batch))

            for key, plan in plans.items():
                for number in range(plan.passes):
                    trials = plan.trials(seed, number, batch.ids)
                    parameters = plan.attack.draw(Draws.keyed(seed, plan.attack.name, trials, batch.ids))
                    shifted = plan.attack.render(pixels, parameters)
                    attacked = Seen(shifted, judge(shifted))
                    writer.add(key, trials, batch.ids, labels, *attacked.answers, parameters.float().numpy())
                    galleries[key].offer(batch, trials, clean, attacked)
                    progress.advance(len(batch))

    rows = RowReader(path)
    results = {
        key: AttackResult(
            name=plan.attack.name,
            description=plan.attack.description(),
            kind=plan.attack.kind,
            settings=plan.attack.settings,
            randomness=plan.attack.randomness,
            examples=galleries[key].examples,
            **score_attack(rows.outcomes(key, plan.attack.randomness == "shared"), judge.class_titles),
        )
        for key, plan in plans.items()
    }
    return score_clean(rows.outcomes(), judge.class_titles), results
