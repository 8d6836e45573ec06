"""`audit`: the worst case of each test model over all attackers."""

from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from dpo_lightning.commands.finish import finish_run
from dpo_lightning.core.goal import Goal
from dpo_lightning.data.labels import validate_class_range
from dpo_lightning.data.sources import validate_output_directory
from dpo_lightning.engine.attack_run import get_run_config
from dpo_lightning.engine.auditor import CALL_COUNT, AttackerLimit, Auditor
from dpo_lightning.engine.batches import get_probe_images
from dpo_lightning.engine.context import RunContext, RunInputs, open_run
from dpo_lightning.engine.datamodule import ImageData
from dpo_lightning.engine.distributed import launch_ranks
from dpo_lightning.engine.identity import identify_audit
from dpo_lightning.engine.label_space import ZooPlan
from dpo_lightning.engine.module import TransferAttack
from dpo_lightning.engine.recording import measure_saved_images
from dpo_lightning.engine.results import create_summary
from dpo_lightning.engine.run_cache import RunCache
from dpo_lightning.engine.stage import TransferStage
from dpo_lightning.engine.trainer import Trainer
from dpo_lightning.exceptions import InputError, format_count
from dpo_lightning.files import write_csv, write_json
from dpo_lightning.metrics.visibility import load_lpips_network
from dpo_lightning.models.zoo import Zoo
from dpo_lightning.options.config_file import read_configs
from dpo_lightning.options.parser import get_command_parser
from dpo_lightning.reporting.gate import select_limits, validate_limits
from dpo_lightning.reporting.run import Run
from dpo_lightning.runs.config import drop_default_options, hash_config, to_serializable
from dpo_lightning.runs.directory import get_default_directory
from dpo_lightning.runs.resume import get_exact_identity
from dpo_lightning.runs.schema import AuditSummary, ModelAudit, Summary
from dpo_lightning.runs.summary import summarize_cost, summarize_models, summarize_perturbation, summarize_zoos
from dpo_lightning.runs.worst_cases import collect_worst_scores, get_worst_case_key, iterate_worst_rows

TRANSFER_PRESET = "quick_swin_t.yaml"
SHARED_OPTIONS = ("epsilon", "norm", "precision", "compile")
"""The options of `model` that do not describe a transfer attack of the user's own."""


def _create_attack(model: TransferAttack, *sources: Mapping[str, Any]) -> TransferAttack:
    """Return the attack of the configs `sources`, with the seed and the `SHARED_OPTIONS` of `model`."""
    attack, parser = model.attack, get_command_parser("audit")
    values = attack.epsilon, attack.norm, model.precision, model.compile_option
    options = {"model": dict(zip(SHARED_OPTIONS, values, strict=True)), "seed_everything": attack.seed}
    return parser.create_arguments(parser.merge_sources([*sources, options]), data=0, zoo=0, trainer=0)[0]["model"]


def _load_inputs(model: TransferAttack, data: ImageData, zoo: Zoo, cache: RunCache) -> RunInputs:
    images = cache.load_data(data, zoo)
    if not images.labels:
        raise InputError(
            "An audit measures robust accuracy, so its images need labels. Set --data.source to a directory with a "
            "subdirectory for each class or with a labels.csv, and leave --data.labels at check or trust."
        )
    spec = zoo.members[0].spec
    class_count = data.classes.count or cache.models.load_model(spec, get_probe_images(images)).metadata["classes"]
    validate_class_range("label", images.labels, images.ids, class_count)
    plan, goal = ZooPlan("shared", class_count, zoo.members), Goal(torch.tensor(images.labels))
    is_strict = data.labels == "check"
    return RunInputs(images, plan, cache.models, model.attack.seed, lambda _: goal, is_strict, [], None, CALL_COUNT)


def _write_results(context: RunContext, auditor: Auditor, summary: Summary, limit: AttackerLimit) -> None:
    """Store the worst cases, and write `results.csv` and `summary.json`."""
    store, images, models = context.store, context.images, {model.spec.label: model for model in auditor.models}
    date = store.update_date(any([model.store_worst_cases() for model in auditor.models]))  # noqa: C419
    audits = {
        label: ModelAudit(stages=model.stages, checks=[check._asdict() for check in model.checks])
        for label, model in models.items()
    }
    table = collect_worst_scores(store, images, context.goal, context.indices, models)
    records = [item for scores in table for item in store.get_attacks(get_worst_case_key(scores.metadata), images.ids)]
    summary["audit"] = AuditSummary(attacker=limit, date=date, models=audits)
    # By key, so that a transfer attack that serves several models counts once.
    attempts = {
        (item.key, item.image_index): item
        for model in auditor.models
        for item in model.attempts
        if item.attacker != "cross_model"
    }.values()
    diagnoses = [model.diagnosis for model in auditor.models if model.diagnosis]
    summary["gradients"] = sum(item.record.gradients for item in attempts) + sum(item.gradients for item in diagnoses)
    summary["queries"] = sum(item.queries for item in attempts) + sum(item.queries for item in diagnoses)
    summary["models"], summary["zoos"] = summarize_models(table), summarize_zoos(table)
    summary["perturbation"] = summarize_perturbation([record for record in records if record.linf] or records)
    cost = summary["cost"] = summarize_cost([item.record for item in attempts])
    if cost["seconds_per_image"]:  # An image takes the sum of its attempts, over all stages and models.
        cost["seconds_per_image"] *= cost["timed_images"] / len(images)
        cost["timed_images"] = len(images)
    write_csv(context.directory.results_file, iterate_worst_rows(store, images, table))
    write_json(context.directory.summary_file, summary)


def audit(
    model: TransferAttack | None = None,
    data: ImageData | None = None,
    zoo: Zoo | None = None,
    *,
    attacker: AttackerLimit = None,
    max_success_rate: float | None = None,
    min_clean_accuracy: float | None = None,
    output: str | Path | None = None,
    overwrite: bool = False,
    lpips: bool = False,
    trainer: Trainer | None = None,
) -> Run:
    """Find the worst case of each test model over noise, transfer, white-box and query attacks.

    Each stage attacks the images that the earlier ones did not break, and soundness checks apply their remedies.

    Args:
        model: Gives ε, the norm and the seed. If it also sets a surrogate or an attack, that runs after the built-in
            transfer attack.
        data: The clean images, which need labels.
        zoo: Its test models are audited, each also behind each defence, which the attackers know.
        attacker: The strongest access to assume: transfer, query or white_box. Unset means the strongest that each
            model allows.
        max_success_rate: The limit to store for the report and for `check_success_rate`.
        min_clean_accuracy: The lower limit on the clean accuracy, likewise.
        output: The run directory. Unset means a directory under runs/, named after the settings.
        overwrite: Whether to replace an earlier run in the run directory, instead of resuming or refusing it.
        lpips: Whether to measure LPIPS besides PSNR and SSIM. It downloads AlexNet's weights.
        trainer: The devices. Unset means one, or those of a launcher.

    Returns:
        The finished run. Repeating an interrupted call resumes it, also with more images or models.

    Raises:
        InputError: If the settings, data or models are invalid, or `output` holds another run.

    Examples:
        ```python
        run = dpo.audit(dpo.TransferAttack(epsilon="8/255"), dpo.ImageData("photos"), dpo.Zoo(test=my_model))
        dpo.check_success_rate(run, 0.2)
        ```
    """
    model, data, zoo = model or TransferAttack(), data or ImageData(), zoo or Zoo()
    zoo, attack = Zoo(None, zoo.specs["test"], defence=zoo.defences).bind_class_names(data.classes.names), model.attack
    validate_limits(max_success_rate, min_clean_accuracy)
    if attacker not in (None, "transfer", "query", "white_box"):
        raise InputError(f"attacker must be transfer, query or white_box, not {attacker!r}.")
    if model.target is not None:
        raise InputError("An audit counts any wrong prediction, which includes every target. Set --model.target=null.")
    if not zoo.members:
        raise InputError("An audit needs a model to attack. Name it with --zoo.test.")
    if not attack.budget:
        raise InputError("An audit needs a positive --model.epsilon, such as 8/255.")
    if output and isinstance(data.source, str):
        validate_output_directory(data.source, output)
    config, transfers = get_run_config(model, data, zoo), [_create_attack(model, *read_configs(TRANSFER_PRESET))]
    settings = {"model": drop_default_options(config["model"], attack), "seed": attack.seed, "attacker": attacker}
    if config["model"] == to_serializable(_create_attack(model).get_config()):
        config["model"] = {name: config["model"][name] for name in SHARED_OPTIONS}
        settings["model"] = {**config["model"], "surrogate": []}
    elif config["model"] != to_serializable(transfers[0].get_config()):
        transfers.append(model)
    limits = select_limits({"max_success_rate": max_success_rate, "min_clean_accuracy": min_clean_accuracy})
    config |= {"attacker": attacker, **limits}
    with launch_ranks(trainer) as distributed:
        lpips_network = load_lpips_network(distributed.device) if lpips else None
        inputs = _load_inputs(model, data, zoo, cache := RunCache(distributed.device))
        probe_images = get_probe_images(inputs.images)
        victims = {spec.label: cache.models.load_model(spec, probe_images).metadata for spec in inputs.plan.specs}
        manifest = identify_audit(settings, victims, inputs.images, output)
        distributed.require_agreement(
            hash_config(get_exact_identity(manifest.identity)),
            "The ranks have different images, settings or models. Run the same command on the same data on each.",
        )
        names = ["audit", *(label.split(".")[0] for label in list(victims)[:3])]
        path = output or distributed.run_on_rank_zero(lambda: get_default_directory(names, manifest.identity))
        with open_run(distributed, inputs, path, manifest, overwrite) as context:
            context.start_run("audit", config)
            counts = format_count(len(victims), "model"), format_count(len(context.images), "image")
            distributed.progress.write_message("Auditing {} on {}.".format(*counts))
            context.write_clean_images(distributed.get_shard(context.indices))
            auditor = Auditor(context, attack, data.batch_size)
            auditor.run_stages(attacker, stages := [TransferStage(item, data, zoo, cache) for item in transfers])
            cases = sorted({(case.key, index) for item in auditor.models for index, case in item.cases.items()})
            for key, group in groupby(cases, lambda case: case[0]):
                measure_saved_images(context, key, [index for _, index in group], lpips_network)
            summary = create_summary(context, "audit", config, data.classes.names)
            summary["surrogate"] = []
            summary["notes"] = [*context.plan.notes, *(note for stage in stages for note in stage.notes)]
            budget = {name: config["model"][name] for name in ("epsilon", "norm")}
            summary["attack"] = {"description": "Audit", **budget, "levels": attack.epsilon_levels, "target": None}
            return finish_run(context, lambda: _write_results(context, auditor, summary, attacker))
