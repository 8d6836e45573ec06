"""The options of `benchmark`: from configs and flags to the objects of each attack on each surrogate."""

import copy
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from dpo_lightning.engine.datamodule import ImageData
from dpo_lightning.engine.module import TransferAttack
from dpo_lightning.engine.trainer import Trainer
from dpo_lightning.exceptions import InputError, format_bullet_list, validate_integer
from dpo_lightning.models.zoo import Zoo
from dpo_lightning.options.attack_items import create_notes, load_item, parse_items
from dpo_lightning.options.config_file import is_null, read_configs
from dpo_lightning.options.config_merge import flatten_sections
from dpo_lightning.options.loader import Config
from dpo_lightning.options.parser import get_command_parser
from dpo_lightning.reporting.gate import LIMIT_NAMES
from dpo_lightning.reporting.table_options import TableOptions
from dpo_lightning.runs.config import find_differences, to_serializable

MAX_RUN_COUNT = 10_000
MAX_ATTACK_COUNT = 500
MAX_GRADIENTS = 100_000


@dataclass(frozen=True)
class AttackEntry:
    """An attack on one surrogate, before it is fitted to a budget.

    Attributes:
        name: The name of its rows.
        reference: The name of the attack that it is compared with, if one was chosen.
        scale: The count that follows the budget, if one was chosen.
        model: The surrogate and the attack.
        data: The benchmark's images, without those that tuned this attack.
    """

    name: str
    reference: str | None
    scale: Literal["steps", "copies"] | None
    model: TransferAttack
    data: ImageData


@dataclass(frozen=True)
class BenchmarkPlan:
    """The validated options. `tables` has the entries of each surrogate, and a budget of None keeps each cost."""

    tables: list[list[AttackEntry]]
    seeds: list[int]
    budgets: list[int | None]
    rate: Literal["success", "effect"]
    zoo: Zoo
    output: str | None
    trainer: Trainer
    notes: list[str]
    table_options: TableOptions


def _to_list(value: Any, name: str) -> list[Any]:
    if is_null(value):
        return []
    if isinstance(value, str) and "," in value and not os.path.exists(value):
        raise InputError(f"{name} has a comma outside brackets. Write several values as a list: [{value[:100]}].")
    items = list(value) if isinstance(value, list | tuple | range) else [value]
    if not items:
        raise InputError(f"{name} is an empty list. Give at least one value.")
    return items


def _validate_integers(value: Any, name: str, minimum: int, maximum: int | None = None) -> list[int]:
    numbers = _to_list(value, name)
    for number, count in Counter(numbers).items():
        validate_integer(f"Each of {name}", number, minimum, maximum)
        if count > 1:
            raise InputError(f"{name} has {number} more than once. Remove the repetition.")
    return numbers


def _validate_shared_options(configs: Sequence[tuple[str, Config]], skipped_sections: Sequence[str]) -> None:
    """Raise `InputError` unless all attacks have the same images, victims and goal."""

    def get_shared_options(config: Config) -> dict[str, Any]:
        data = {key: value for key, value in config.data.get_config().items() if key not in ("tuned_on", "batch_size")}
        goal = {"target": config.model.target, "class_map": "separate" if config.model.is_separate else None}
        sections = {"data": data, "zoo": config.zoo.get_config(), "model": goal}
        return to_serializable({key: value for key, value in sections.items() if key not in skipped_sections})

    first_name, first_options = configs[0][0], get_shared_options(configs[0][1])
    for name, config in configs[1:]:
        if differences := find_differences(first_options, get_shared_options(config)):
            lines = (f"--{key}: {str(old)[:80]} and {str(new)[:80]}" for key, (old, new) in differences.items())
            raise InputError(
                f"{first_name} and {name} differ in their images, victims or goal, so they cannot share a table. "
                f"Set these options for all attacks, by a flag or --config:{format_bullet_list(lines)}"
            )


def _select_data(variants: list[ImageData], tuned_on: Any, is_explicit: bool) -> ImageData:
    """Return the one of `variants` that omits the tuning images of an attack. A missing one is appended."""
    base = variants[0]
    if is_explicit and base.tuned_on:
        if tuned_on not in (None, base.tuned_on):
            raise InputError("data and an attack have different values of tuned_on. Remove it from data.")
        return base
    for data in variants:
        if data.tuned_on == tuned_on:
            return data
    variants.append(copy.copy(base))
    variants[-1].tuned_on = tuned_on
    return variants[-1]


def _read_source(source: Any) -> Sequence[Mapping[str, Any]]:
    """Return a mapping as it is, or a config after its bases."""
    if not isinstance(source, Mapping | str | os.PathLike):
        raise InputError(f"config must be a config's name or path, a mapping, or a list of them, not {source!r}.")
    return [source] if isinstance(source, Mapping) else read_configs(os.fspath(source))


def _flatten_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's options by their dotted names, with those of `predict` as the lists that they stand for."""
    options = flatten_sections(config)
    for single, several in (("model.surrogate", "surrogates"), ("seed_everything", "seeds")):
        if single in options and not is_null(options.get(several)):
            raise InputError(f"{several} and {single} are both set. Keep one.")
    options |= {"surrogates": None} if "model.surrogate" in options else {}
    return options | ({"seeds": options["seed_everything"]} if "seed_everything" in options else {})


def create_plan(
    sources: Sequence[Any], data: ImageData | None = None, zoo: Zoo | None = None, trainer: Trainer | None = None
) -> BenchmarkPlan:
    """Build and validate the objects of a benchmark. No model or image is loaded.

    Args:
        sources: Configs and mappings of options. A later one wins.
        data: Replaces the `data` options, except an attack's `tuned_on`.
        zoo: Replaces the `zoo` options.
        trainer: Replaces the `trainer` options.

    Raises:
        InputError: If an option is invalid, or the attacks cannot share a table.
    """
    parser = get_command_parser("benchmark")
    configs = [_flatten_config(config) for source in sources for config in _read_source(source)]
    options = parser.merge_sources(configs)
    own_names = [*parser.own_names, "output", *LIMIT_NAMES]
    # The items of the first two are converted later, as options of each attack.
    attacks, surrogates = (_to_list(options.values.pop(name, None), name) for name in ("attacks", "surrogates"))
    own = parser.parse_values({name: value for name, value in options.values.items() if name in own_names})
    if not attacks:
        raise InputError("benchmark needs attacks, as in --attacks=[bsr_r50.yaml,strong_r50.yaml].")
    seeds = _validate_integers(own.get("seeds"), "seeds", 0) or [0]
    gradients = sorted(_validate_integers(own.get("gradients"), "gradients", 1, MAX_GRADIENTS))
    budgets: list[int | None] = [*gradients] or [None]
    validate_integer("The number of attacks", len(attacks), maximum=MAX_ATTACK_COUNT)
    run_count = len(attacks) * max(1, len(surrogates)) * len(seeds) * len(budgets)
    validate_integer("The number of runs, attacks × surrogates × seeds × gradients,", run_count, maximum=MAX_RUN_COUNT)
    trainer = trainer or parser.create_trainer(options)
    shared = [
        {name: value for name, value in config.items() if name not in own_names and not name.startswith("trainer.")}
        for config in configs
    ]
    items = parse_items(attacks, own.get("reference"))
    # A flag may select some of a config's surrogates, for all of which its attacks have settings.
    declared = [model for config in configs for model in _to_list(config.get("surrogates"), "surrogates")]
    declared += [config["model.surrogate"] for config in configs if "model.surrogate" in config]
    notes = create_notes(items, shared, declared)
    names = {name: own[name] for name in ("label", "environment", "columns", "means_only") if own.get(name) is not None}
    table_options = TableOptions(**names, latex_names={item.name: item.latex_name for item in items if item.latex_name})
    loaded = [(item, load_item(item, shared, model, trainer)) for model in surrogates or [None] for item in items]
    skipped_sections = [name for name, value in (("data", data), ("zoo", zoo)) if value is not None]
    # A search's best.yaml states the size that it inferred, which then holds for the attacks that state none.
    size = next((config.data.size for _, config in loaded if config.data.size), None)
    for _, config in loaded:
        config.data.size = config.data.size or size
    _validate_shared_options([(item.name, config) for item, config in loaded], skipped_sections)
    variants, tables = [data or loaded[0][1].data], list[list[AttackEntry]]()
    for item, config in loaded:
        entry_data = _select_data(variants, config.data.tuned_on, data is not None)
        table = next((table for table in tables if table[0].model.specs == config.model.specs), None)
        if table is None:
            tables.append(table := [])
        elif any(entry.name == item.name for entry in table):
            raise InputError(f"surrogates has {config.model.specs[0].label} more than once. Remove the repetition.")
        table.append(AttackEntry(item.name, item.reference, item.scale, config.model, entry_data))
    zoo = zoo or loaded[0][1].zoo
    rate: Literal["success", "effect"] = own.get("rate") or "success"
    return BenchmarkPlan(tables, seeds, budgets, rate, zoo, own.get("output"), trainer, notes, table_options)
