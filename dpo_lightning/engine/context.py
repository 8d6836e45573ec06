"""An open run: its locked directory, its journal, and a zoo that has scored the clean images."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from dpo_lightning.core.goal import Goal
from dpo_lightning.data.dataset import ImageSet, get_buffer_capacity, map_in_threads
from dpo_lightning.engine.batches import get_probe_images, prefetch
from dpo_lightning.engine.distributed import DistributedContext
from dpo_lightning.engine.label_space import ZooPlan, check_clean_accuracy, create_head_notes
from dpo_lightning.engine.loggers import log_settings, validate_log_directories
from dpo_lightning.engine.model_cache import ModelCache
from dpo_lightning.engine.surrogate import Surrogate
from dpo_lightning.engine.victims import Victims
from dpo_lightning.files import write_yaml
from dpo_lightning.images.image_io import write_png
from dpo_lightning.models.fingerprint import is_same_model
from dpo_lightning.models.spec import ModelSpec
from dpo_lightning.models.zoo import ZooMember
from dpo_lightning.runs.directory import RunDirectory
from dpo_lightning.runs.journal import Journal
from dpo_lightning.runs.reader import get_image_path, read_saved_image
from dpo_lightning.runs.schema import GoalRecord, Manifest
from dpo_lightning.runs.store import ResultStore
from dpo_lightning.runs.summary import Scores, collect_scores

LABEL_CHECK_BATCH_SIZE = 640
VERIFY_BATCH_SIZE = 64
RANDOMNESS_NOTES = {
    "seeded": "is randomized. It is seeded for each image, with the same seed for its adversarial image.",
    "unseeded": "is randomized by a source that cannot be seeded, so a new run would give other predictions.",
}


class RunInputs(NamedTuple):
    """What a command has loaded before it opens its directory.

    Attributes:
        images: The clean images.
        plan: The zoo, and its classes.
        models: Loads the zoo's models once.
        seed: Seed of the random defences.
        create_goal: Returns the goal of all images, given the clean predictions that stand in for missing labels.
        strict_labels: Whether a clean accuracy that indicates wrong labels is an error. Otherwise it is a note.
        surrogates: The metadata of each surrogate, which makes a model white-box.
        surrogate: The loaded surrogate, if the command attacks.
        call_count: The number of calls whose majority is the prediction of a randomized model.
    """

    images: ImageSet
    plan: ZooPlan
    models: ModelCache
    seed: int
    create_goal: Callable[[Any], Goal]
    strict_labels: bool
    surrogates: Sequence[Mapping[str, Any]]
    surrogate: Surrogate | None = None
    call_count: int = 1


@dataclass(frozen=True)
class RunContext:
    """A locked run whose zoo has scored the clean images. `open_run` creates it.

    `goal` is in the victims' classes, and `surrogate_goal` in the surrogate's. They differ if the label space is
    `separate`: the attack then moves each image away from the surrogate's clean prediction.
    """

    distributed: DistributedContext
    directory: RunDirectory
    victims: Victims
    images: ImageSet
    plan: ZooPlan
    surrogates: Sequence[Mapping[str, Any]]
    goal: Goal
    surrogate_goal: Goal

    @property
    def store(self) -> ResultStore:
        """The run's results."""
        return self.victims.store

    @property
    def indices(self) -> range:
        """The indices of all images."""
        return range(len(self.images))

    def is_white_box(self, label: str) -> bool:
        """Return whether a model is the same network as a surrogate."""
        return any(is_same_model(self.store.get_model_metadata(label), item) for item in self.surrogates)

    def select_images(self, indices: Sequence[int]) -> Self:
        """Return the context of the images at `indices`, with the same store and models."""
        images, rows = self.images.select_images(indices), torch.tensor(indices)
        return replace(self, images=images, goal=self.goal[rows], surrogate_goal=self.surrogate_goal[rows])

    def get_goal(self, ids: Sequence[str]) -> Goal:
        """Return the victims' goal for the images `ids`."""
        return self.goal[torch.tensor([self.images.indices[image_id] for image_id in ids])]

    def get_scores(self, attack_key: str, indices: Sequence[int], keys: Sequence[tuple[str, str]]) -> list[Scores]:
        """Return the stored scores of the models with these (split, label) keys."""
        return collect_scores(self.store, self.images, self.goal, self.surrogates, attack_key, indices, keys)

    def resolve_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return `config` with `data.size` set to the size of the loaded images."""
        return {**config, "data": {**config["data"], "size": self.images.size}}

    def start_run(self, command: str, config: Mapping[str, Any]) -> None:
        """Store the config and the goal, which ends validation: later errors keep the directory. Collective."""
        if self.distributed.trainer.is_global_zero:
            config, targets = self.resolve_config(config), self.goal.targets
            with self.directory.preserve_edits():
                write_yaml(self.directory.config_file, config)
            goal = GoalRecord(self.images.ids, self.goal.labels.tolist(), None if targets is None else targets.tolist())
            self.store.add_goal(goal)
            self.directory.commit_start()
            log_settings(self.distributed.trainer, command, self.directory.path, config)
        self.register_members()

    def register_members(self) -> None:
        """Add the zoo's members to the models that the results list. Collective."""
        if self.distributed.trainer.is_global_zero:
            self.store.add_members({member.key: member.spec.get_config() for member in self.plan.members})
        self.distributed.synchronize_store(self.store)

    def write_clean_images(self, indices: Sequence[int]) -> None:
        """Write the clean images at `indices` that are missing."""

        def write_if_missing(image_id: str) -> None:
            if not (path := get_image_path(self.directory.clean, image_id)).exists():
                write_png(path, self.images.get_image(image_id))

        map_in_threads(write_if_missing, [self.images.ids[index] for index in indices])

    def read_saved_images(self, attack_key: str, indices: Sequence[int]) -> Tensor:
        """Read the adversarial images at `indices` from their files, and verify their digests."""

        def read_image(image_id: str) -> Tensor:
            (record,) = self.store.get_attacks(attack_key, [image_id])
            return read_saved_image(self.directory.get_image_directory(attack_key), image_id, record.digest)

        return torch.stack(map_in_threads(read_image, [self.images.ids[index] for index in indices]))

    def list_unsaved_images(self, attack_key: str, indices: Sequence[int]) -> list[int]:
        """Return those of `indices` whose adversarial image lacks its record or its file. Collective."""
        directory, ids = self.directory.get_image_directory(attack_key), self.images.ids

        def is_saved(image_id: str) -> bool:
            return self.store.has_attack(attack_key, image_id) and get_image_path(directory, image_id).exists()

        return self.distributed.run_on_rank_zero(lambda: [index for index in indices if not is_saved(ids[index])])

    def verify_saved_images(self, attack_key: str, indices: Sequence[int]) -> None:
        """Check the digests of this rank's shard of the adversarial images, and restore missing clean ones."""
        for block in batched(self.distributed.get_shard(indices), VERIFY_BATCH_SIZE):
            self.read_saved_images(attack_key, block)
            self.write_clean_images(block)

    def score_saved_images(self, attack_key: str, indices: Sequence[int], specs: Sequence[ModelSpec] = ()) -> None:
        """Score the adversarial images at `indices` from their files, on `specs` or else all members. Collective."""
        shard = self.distributed.get_shard(indices)
        records = self.store.get_attacks(attack_key, [self.images.ids[index] for index in shard])
        digests = {index: record.digest for index, record in zip(shard, records, strict=True)}
        read_images = partial(self.read_saved_images, attack_key)
        specs = specs or [spec for _, spec in self.plan.members]
        self.victims.score_images(specs, self.images, self.goal, digests, read_images)
        self.distributed.synchronize_store(self.store)


def _predict_clean_classes(
    distributed: DistributedContext, store: ResultStore, images: ImageSet, surrogate: Surrogate
) -> Tensor:
    """Return the surrogate's prediction for every clean image. It is stored, so a resumed run has the same labels."""
    shard, known = distributed.get_shard(range(len(images))), surrogate.predictions
    unstored = [index for index in shard if store.get_surrogate_prediction(images.ids[index]) is None]
    pending = [index for index in unstored if images.digests[index] not in known]
    batches = list(batched(pending, min(LABEL_CHECK_BATCH_SIZE, get_buffer_capacity(images.shape))))
    with distributed.progress.create_bar("Checking the labels", len(pending), "images", transient=True) as bar:
        for indices, pixels in zip(batches, prefetch(images.get_images, batches, distributed.device), strict=True):
            classes = surrogate.predict_classes(pixels).tolist()
            known.update(zip((images.digests[index] for index in indices), classes, strict=True))
            bar.update(len(indices))
    store.add_surrogate_predictions({images.ids[index]: known[images.digests[index]] for index in unstored})
    distributed.synchronize_store(store)
    predictions = torch.tensor([store.get_surrogate_prediction(image_id) for image_id in images.ids])
    known.update(zip(images.digests, predictions.tolist(), strict=True))
    return predictions


def _score_clean_images(
    distributed: DistributedContext, victims: Victims, images: ImageSet, goal: Goal | None, members: Sequence[ZooMember]
) -> list[Tensor]:
    """Return each member's clean predictions. Runs that share their models share these scores too. Collective."""
    store, specs, shard = victims.store, [spec for _, spec in members], distributed.get_shard(range(len(images)))
    columns = [tuple(column.tolist()) for column in (goal.labels, goal.targets) if column is not None] if goal else []
    keys: list[Hashable] = []
    for spec in specs:
        model = victims.models[spec.label]
        seed = victims.seed if spec.defence or "randomized" in model.metadata else None
        keys.append((spec.defence, seed, tuple(images.ids), tuple(images.digests), *columns))
        if records := model.clean_scores.get(keys[-1]):
            rows = [i for i in shard if not store.has_score(spec.label, images.ids[i], images.digests[i])]
            ids, digests = [images.ids[i] for i in rows], [images.digests[i] for i in rows]
            store.add_scores(spec.label, ids, digests, [records[i] for i in rows])
    victims.score_images(specs, images, goal, {index: images.digests[index] for index in shard}, images.get_images)
    distributed.synchronize_store(store)
    for spec, key in zip(specs, keys, strict=True):
        victims.models[spec.label].clean_scores[key] = store.get_scores(spec.label, images.ids, images.digests)
    return [victims.get_predictions(spec, images.ids, images.digests) for spec in specs]


def _validate_labels(
    distributed: DistributedContext, victims: Victims, inputs: RunInputs
) -> tuple[Goal, Goal, list[str]]:
    """Score the clean images, and return the victims' goal, the surrogate's, and notes on them. Collective."""
    images, plan, strict, notes = inputs.images, inputs.plan, inputs.strict_labels, list[str]()
    score_clean_images = partial(_score_clean_images, distributed, victims, images)
    labels = predictions = None
    if inputs.surrogate:
        labels = predictions = _predict_clean_classes(distributed, victims.store, images, inputs.surrogate)
    is_separate = plan.label_space == "separate"
    if images.labels is None and predictions is not None:
        name = "the surrogate"
        if plan.label_source:
            labels, name = score_clean_images(None, [plan.label_source])[0], plan.label_source.spec.label
        notes.append(
            f"The images have no labels, so each takes the clean prediction of {name}. "
            "Clean accuracy then means agreement with that model."
        )
    goal = inputs.create_goal(labels)
    if predictions is not None and not is_separate:
        notes += check_clean_accuracy("The surrogate", predictions, goal, plan.class_count, strict)
    if goal.targets is not None and (count := int((goal.targets == goal.labels).sum())):
        notes.append(
            f"{count} of {len(images)} images have their own label as the target. They count as failures, "
            "and are flagged as target_is_label in results.csv."
        )
    for (_, spec), clean in zip(plan.members, score_clean_images(goal, plan.members), strict=True):
        notes += check_clean_accuracy(spec.label, clean, goal, plan.class_count, strict and not spec.defence)
    surrogate_goal = Goal(predictions) if is_separate and predictions is not None else goal
    score_clean_images(surrogate_goal, plan.proxies)
    return goal, surrogate_goal, notes


@contextmanager
def open_run(
    distributed: DistributedContext, inputs: RunInputs, path: str | Path, manifest: Manifest | None, overwrite: bool
) -> Iterator[RunContext]:
    """Lock a run directory for the block, load the zoo, and validate the labels. Collective.

    Args:
        distributed: The launched ranks.
        inputs: The images and the models.
        path: The run directory.
        manifest: The run to create or resume. None opens an existing run without comparing its identity.
        overwrite: Whether to replace an earlier run in `path`.

    Raises:
        InputError: If the directory holds another run, or a model or the labels are invalid.
    """
    directory, images, plan = RunDirectory(path), inputs.images, inputs.plan

    def lock_directory() -> Any:
        validate_log_directories(distributed.trainer, directory.path)
        return directory.acquire_lock() if manifest is None else directory.create_or_resume(manifest, overwrite)

    with directory.release_on_exit():
        store = ResultStore(Journal(directory.journal, distributed.run_on_rank_zero(lock_directory)))
        models = plan.load_models(store, inputs.models, get_probe_images(images))
        victims = Victims(
            store, models, distributed.device, inputs.seed, distributed.progress, len(images), inputs.call_count
        )
        goal, surrogate_goal, notes = _validate_labels(distributed, victims, inputs)
        kinds = {model.spec.label: model.metadata.get("randomized") for model in models.values()}
        notes += [f"{label} {RANDOMNESS_NOTES[kind]}" for label, kind in kinds.items() if kind]
        notes += create_head_notes(inputs.surrogates, {item.spec.label: item.metadata for item in models.values()})
        plan = replace(plan, notes=[*images.notes, *plan.notes, *notes])
        yield RunContext(distributed, directory, victims, images, plan, inputs.surrogates, goal, surrogate_goal)
