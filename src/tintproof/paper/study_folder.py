"""The folder that holds one study: its settings, and each job's model and run."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tintproof.errors import InputError, differences
from tintproof.models.manifest import MANIFEST, read_manifest
from tintproof.paper.study import Job
from tintproof.report.store import REPORT
from tintproof.runtime.files import atomic_file
from tintproof.runtime.output_folders import finish_interrupted_write
from tintproof.runtime.reading import read_json
from tintproof.runtime.versions import require_known_format

FORMAT_VERSION = 1
SETTINGS = "study.json"


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    def model(self, job: Job) -> Path:
        return self.path / "models" / job.name

    def run(self, job: Job) -> Path:
        return self.path / "runs" / job.name

    def has_model(self, job: Job) -> bool:
        finish_interrupted_write(self.model(job))
        return (self.model(job) / MANIFEST).exists()

    def has_run(self, job: Job) -> bool:
        finish_interrupted_write(self.run(job))
        return (self.run(job) / REPORT).exists()

    def started_from_scratch(self, jobs: Iterable[Job]) -> set[str]:
        """The models that were planned with ImageNet's weights, and trained without."""
        manifests = ((job, read_manifest(self.model(job))) for job in jobs if job.recipe.pretrained)
        return {job.model for job, stored in manifests if stored and not stored.provenance["recipe"]["pretrained"]}

    def claim(self, settings: Mapping[str, object]) -> None:
        """Finished jobs are skipped, so a folder must never mix two studies."""
        if (file := self.path / SETTINGS).exists():
            stored = read_json(file)
            require_known_format(self.path, stored.get("format_version"), FORMAT_VERSION)
            if changes := differences(stored.get("settings", {}), settings):
                raise InputError(f"{self.path} holds a study with other settings ({changes}). Choose another --out.")
        elif any(self.path.glob("[!.]*")):
            raise InputError(f"{self.path} holds other files and no study. Choose a new folder with --out.")
        else:
            with atomic_file(file) as draft:
                draft.write_text(json.dumps({"format_version": FORMAT_VERSION, "settings": settings}), "utf-8")

    def require_same_recipes(self, jobs: Iterable[Job]) -> None:
        """Jobs are compared with each other, so none may join those that another release trained differently."""
        for job in jobs:
            if (manifest := read_manifest(self.model(job))) is None:
                continue
            trained = manifest.provenance["recipe"]
            del trained["color_draws"]  # Training resets it where there is no defense.
            if changes := differences(trained, job.recipe.model_dump(mode="json")):
                raise InputError(f"{self.model(job)} was trained by another recipe ({changes}). Choose another --out.")
