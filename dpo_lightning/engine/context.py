"""The setup that every command shares: lock a run directory, load the zoo, and validate the labels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dpo_lightning.core.goal import Goal
from dpo_lightning.data.dataset import ImageSet, map_in_threads
from dpo_lightning.data.image_io import write_png
from dpo_lightning.data.labels import is_near_chance, validate_accuracy
from dpo_lightning.engine.background import prefetch, should_overlap_io
from dpo_lightning.engine.batches import ImageReader, get_buffer_capacity, get_probe_images
from dpo_lightning.engine.distributed import DistributedContext
from dpo_lightning.engine.loggers import validate_log_directories
from dpo_lightning.engine.model_cache import CachedModel, ModelCache
from dpo_lightning.engine.scorer import ZooScorer
from dpo_lightning.exceptions import InputError
from dpo_lightning.files import write_yaml
from dpo_lightning.models.defences import Defence
from dpo_lightning.models.fingerprint import is_same_model
from dpo_lightning.models.spec import ModelSpec
from dpo_lightning.models.zoo import ZooMember
from dpo_lightning.runs.directory import RunDirectory, get_image_path, read_saved_image
from dpo_lightning.runs.journal import Journal
from dpo_lightning.runs.schema import GoalRecord, LabelSpace, Manifest
from dpo_lightning.runs.store import ResultStore
from dpo_lightning.runs.summary import Scores, collect_scores

LABEL_CHECK_BATCH_SIZE = 160


@dataclass(frozen=True)
class RunSpec:
    """The inputs of `open_run`.

    Attributes:
        path: The run directory.
        manifest: The run to create or resume. None opens an existing run without comparing its identity.
        images: The clean images.
        class_count: The number of outputs that every member must have.
        members: The zoo models to load.
        seed: Seed of the random defence.
        create_goal: Returns the goal of all images, given the clean predictions that stand in for missing labels.
        strict_labels: Whether a clean accuracy that indicates wrong labels is an error. Otherwise it is a note.
        surrogates: The metadata of each surrogate, which makes a model white-box.
        predict_classes: The surrogate's classification of uint8 images, if the command has a surrogate.
        notes: Notes for the summary.
        overwrite: Whether to replace an earlier run in `path`.
        label_space: How the members' classes relate to the surrogate's.
        proxies: Models with the surrogate's classes, which are scored against `RunContext.surrogate_goal`.
        reader: A reader of `images` that other runs share.
        surrogate_predictions: The results of `predict_classes` by digest, which other runs share. It is extended.
    """

    path: str | Path
    manifest: Manifest | None
    images: ImageSet
    class_count: int
    members: Sequence[ZooMember]
    seed: int
    create_goal: Callable[[Tensor | None], Goal]
    strict_labels: bool
    surrogates: Sequence[Mapping[str, Any]] = ()
    predict_classes: Callable[[Tensor], Tensor] | None = None
    notes: Sequence[str] = ()
    overwrite: bool = False
    label_space: LabelSpace = "shared"
    proxies: Sequence[ZooMember] = ()
    reader: ImageReader | None = None
    surrogate_predictions: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class RunContext:
    """A locked run whose zoo models are loaded and have scored the clean images.

    `goal` is in the victims' classes, and `surrogate_goal` in the surrogate's. They differ if `label_space` is
    `separate`: the attack then moves each image away from the surrogate's clean prediction.
    """

    distributed: DistributedContext
    directory: RunDirectory
    store: ResultStore
    images: ImageSet
    reader: ImageReader
    goal: Goal
    class_count: int
    members: Sequence[ZooMember]
    surrogates: Sequence[Mapping[str, Any]]
    scorer: ZooScorer
    notes: tuple[str, ...]
    label_space: LabelSpace
    surrogate_goal: Goal
    proxies: Sequence[ZooMember]

    @property
    def indices(self) -> range:
        """The indices of all images."""
        return range(len(self.images))

    def is_white_box(self, label: str) -> bool:
        """Return whether a model is the same network as a surrogate."""
        return any(is_same_model(self.store.get_model_metadata(label), item) for item in self.surrogates)

    def select_images(self, indices: Sequence[int]) -> "RunContext":
        """Return the context of the images at `indices`, with the same store and models."""
        images, goal = self.images.select_images(indices), self.goal[torch.tensor(indices)]
        scorer = replace(self.scorer, images=images, goal=goal)
        goals: dict[str, Any] = {"goal": goal, "surrogate_goal": self.surrogate_goal[torch.tensor(indices)]}
        return replace(self, images=images, reader=ImageReader(images), scorer=scorer, **goals)

    def select_proxies(self) -> "RunContext":
        """Return the context whose members are the proxies, and whose goal is the surrogate's."""
        scorer = replace(self.scorer, goal=self.surrogate_goal)
        return replace(self, members=self.proxies, goal=self.surrogate_goal, scorer=scorer)

    def get_scores(
        self, attack_key: str, indices: Sequence[int], model_keys: Sequence[tuple[str, str]]
    ) -> list[Scores]:
        """Return the stored scores of the models with these (split, label) keys."""
        return collect_scores(self.store, self.images, self.goal, self.surrogates, attack_key, indices, model_keys)

    def resolve_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return `config` with `data.size` set to the size of the loaded images."""
        return {**config, "data": {**config["data"], "size": self.images.size}}

    def write_config(self, config: Mapping[str, Any]) -> None:
        """Write `config.yaml` and the goal, which ends validation: later errors keep the directory. Collective."""
        targets = None if self.goal.targets is None else self.goal.targets.tolist()

        def write_files() -> None:
            with self.directory.preserve_edits():
                write_yaml(self.directory.config_file, self.resolve_config(config))
            self.store.add_goal(GoalRecord(self.images.ids, self.goal.labels.tolist(), targets))

        self.distributed.run_on_rank_zero(write_files)
        self.distributed.synchronize_store(self.store)

    def register_members(self) -> None:
        """Add `members` to the models that the results list. Collective."""
        if self.distributed.global_rank == 0:
            self.store.add_members({member.key: member.spec.get_config() for member in self.members})
        self.distributed.synchronize_store(self.store)

    def write_clean_images(self) -> None:
        """Write the clean images that are missing. Collective."""

        def write_if_missing(index: int) -> None:
            if not (path := get_image_path(self.directory.clean, self.images.ids[index])).exists():
                write_png(path, self.reader.read_image(index))

        with self.distributed.propagate_errors():
            map_in_threads(write_if_missing, self.distributed.get_shard(self.indices))

    def score_saved_images(
        self, attack_key: str, indices: Sequence[int], members: Sequence[ZooMember], directory: Path
    ) -> None:
        """Score this rank's `indices` from the adversarial images in `directory`, verifying their digests."""
        records = self.store.get_attacks(attack_key, [self.images.ids[index] for index in indices])
        digests = {index: record.digest for index, record in zip(indices, records, strict=True)}
        self.scorer.score_images(
            get_unique_specs(members),
            digests,
            lambda index: read_saved_image(directory, self.images.ids[index], digests[index]),
        )


def get_unique_specs(members: Sequence[ZooMember]) -> list[ModelSpec]:
    """Return the specs of `members`, with a model that is in several splits listed once."""
    return list({member.spec.label: member.spec for member in members}.values())


def _predict_clean_classes(
    distributed: DistributedContext,
    store: ResultStore,
    images: ImageSet,
    reader: ImageReader,
    predict_classes: Callable[[Tensor], Tensor],
    cached: dict[str, int],
) -> Tensor:
    """Return the surrogate's prediction for every clean image. It is stored, so a resumed run has the same labels."""
    shard = distributed.get_shard(range(len(images)))
    pending = [index for index in shard if store.get_surrogate_prediction(images.ids[index]) is None]
    known = {images.ids[index]: cached[images.digests[index]] for index in pending if images.digests[index] in cached}
    pending = [index for index in pending if images.ids[index] not in known]
    batches = list(batched(pending, min(LABEL_CHECK_BATCH_SIZE, get_buffer_capacity(images))))
    loaded = prefetch(reader.read_images, batches, should_overlap_io(distributed.device))
    bar = distributed.progress.create_bar("Checking the labels", len(pending), "images", transient=True)
    with distributed.propagate_errors(), bar:
        store.add_surrogate_predictions(known)
        for indices, pixels in zip(batches, loaded, strict=True):
            predictions = zip(indices, predict_classes(pixels).tolist(), strict=True)
            store.add_surrogate_predictions({images.ids[index]: prediction for index, prediction in predictions})
            bar.update(len(indices))
    distributed.synchronize_store(store)
    classes = torch.tensor([store.get_surrogate_prediction(image_id) for image_id in images.ids])
    cached.update(zip(images.digests, classes.tolist(), strict=True))
    return classes


def _check_accuracy(name: str, predictions: Tensor, goal: Goal, class_count: int, strict: bool) -> list[str]:
    """Raise `InputError` if `strict`, or else return a note, for a clean accuracy that makes any attack succeed."""
    if strict:
        validate_accuracy(name, predictions, goal.labels, class_count)
    elif is_near_chance(predictions, goal.labels, class_count):
        return [f"{name} is near chance on the clean images, so its success rate is uninformative."]
    return []


def _load_zoo(spec: RunSpec, store: ResultStore, cache: ModelCache) -> dict[str, CachedModel]:
    models, probe_images = {}, get_probe_images(spec.images)
    proxy_labels = {proxy.spec.label for proxy in spec.proxies}
    for model_spec in get_unique_specs([*spec.members, *spec.proxies]):
        model = models[model_spec.label] = cache.load_model(model_spec, probe_images)
        if model.metadata["classes"] != spec.class_count and model_spec.label not in proxy_labels:
            raise InputError(
                f"{model_spec.label} has {model.metadata['classes']} outputs, but this run has {spec.class_count} "
                "classes. The victims of a run must share their classes, or be mapped to them by their class_map. "
                "The default zoos are ImageNet's: set --zoo.validation and --zoo.test, to none if necessary."
            )
        code = Defence.parse(model_spec.defence).identify_code(probe_images) if model_spec.defence else {}
        store.add_model(model_spec.label, {**model.metadata, **code, "defence": model_spec.defence})
    return models


def _score_clean_images(
    distributed: DistributedContext, scorer: ZooScorer, reader: ImageReader, members: Sequence[ZooMember]
) -> dict[str, Tensor]:
    """Score the clean images, and return the predictions by model label. Collective."""
    images, model_specs = scorer.images, get_unique_specs(members)
    with distributed.propagate_errors():
        digests = {index: images.digests[index] for index in distributed.get_shard(range(len(images)))}
        for model_spec in model_specs:
            scorer.restore_clean_scores(model_spec, list(digests))
        scorer.score_images(model_specs, digests, reader.read_image)
    distributed.synchronize_store(scorer.store)
    records = {item.label: scorer.cache_clean_scores(item) for item in model_specs}
    return {label: torch.tensor([record.prediction for record in scores]) for label, scores in records.items()}


def _create_randomness_notes(models: Mapping[str, CachedModel]) -> list[str]:
    explanations = {
        "seeded": "is randomized. It is seeded for each image, with the same seed for its adversarial image.",
        "unseeded": "is randomized by a source that cannot be seeded, so a new run would give other predictions.",
    }
    kinds = {model.spec.label: model.metadata.get("randomized") for model in models.values()}
    return [f"{label} {explanations[kind]}" for label, kind in kinds.items() if kind]


@contextmanager
def open_run(
    distributed: DistributedContext, spec: RunSpec, model_cache: ModelCache | None = None
) -> Iterator[RunContext]:
    """Lock a run directory for the block, load the zoo, and validate the labels. Collective.

    Args:
        distributed: The launched ranks.
        spec: The run.
        model_cache: Zoo models shared with other runs. Unset means a new cache.

    Raises:
        InputError: If the directory holds another run, or a model or the labels are invalid.
    """
    directory, images, manifest = RunDirectory(spec.path), spec.images, spec.manifest
    distributed.run_on_rank_zero(lambda: validate_log_directories(distributed.trainer, directory.path))
    with directory.release_on_exit():
        records = distributed.run_on_rank_zero(
            lambda: (
                directory.acquire_lock() if manifest is None else directory.create_or_resume(manifest, spec.overwrite)
            )
        )
        store, reader = ResultStore(Journal(directory.journal, records)), spec.reader or ImageReader(images)
        notes, predictions = [*images.notes, *spec.notes], None
        if spec.predict_classes is not None:
            predictions = _predict_clean_classes(
                distributed, store, images, reader, spec.predict_classes, spec.surrogate_predictions
            )
        is_separate = spec.label_space == "separate" and predictions is not None
        with distributed.propagate_errors():
            goal = None if is_separate and images.labels is None else spec.create_goal(predictions)
            if predictions is not None and goal is not None and not is_separate:
                notes += _check_accuracy("The surrogate", predictions, goal, spec.class_count, spec.strict_labels)
            models = _load_zoo(spec, store, model_cache or ModelCache(distributed.device))
        scorer = ZooScorer(images, goal, store, models, distributed.device, spec.seed, distributed.progress)
        if goal is None:
            reference = min(spec.members, key=lambda member: member.split != "test")
            goal = spec.create_goal(_score_clean_images(distributed, scorer, reader, [reference])[reference.spec.label])
            scorer = replace(scorer, goal=goal)
            notes.append(
                f"The images have no labels, so each takes the clean prediction of {reference.spec.label}. "
                "Clean accuracy then means agreement with that model."
            )
        if goal.targets is not None and (count := int((goal.targets == goal.labels).sum())):
            notes.append(
                f"{count} of {len(images)} images have their own label as the target. They count as failures, "
                "and are flagged as target_is_label in results.csv."
            )
        surrogate_goal = Goal(predictions) if is_separate and predictions is not None else goal
        clean_predictions = _score_clean_images(distributed, scorer, reader, spec.members)
        with distributed.propagate_errors():
            for model_spec in get_unique_specs(spec.members):
                label, strict = model_spec.label, spec.strict_labels and not model_spec.defence
                notes += _check_accuracy(label, clean_predictions[label], goal, spec.class_count, strict)
        if spec.proxies:
            _score_clean_images(distributed, replace(scorer, goal=surrogate_goal), reader, spec.proxies)
        notes += _create_randomness_notes(models)
        yield RunContext(
            distributed=distributed,
            directory=directory,
            store=store,
            images=images,
            reader=reader,
            goal=goal,
            class_count=spec.class_count,
            members=spec.members,
            surrogates=spec.surrogates,
            scorer=scorer,
            notes=tuple(notes),
            label_space=spec.label_space,
            surrogate_goal=surrogate_goal,
            proxies=spec.proxies,
        )
