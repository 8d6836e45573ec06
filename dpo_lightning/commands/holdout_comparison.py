"""The closing comparison of `optimize`: the tuned attack against its baseline, paired by image."""

from collections.abc import Sequence

from dpo_lightning.core.attack import Attack
from dpo_lightning.engine.runner import AttackRunner
from dpo_lightning.runs.config import get_attack_key
from dpo_lightning.runs.schema import (
    DIFFERENCE_KEYS,
    RateComparison,
    ZooComparison,
    serialize_fields,
)
from dpo_lightning.runs.summary import Scores, compare_tables, group_black_box_scores, summarize_zoos


def _compare_scores(tuned: Sequence[Scores], baseline: Sequence[Scores]) -> dict[str, ZooComparison]:
    """Return both attacks' rates and their paired differences, by zoo."""
    tuned_rates, baseline_rates = summarize_zoos(tuned), summarize_zoos(baseline)
    baseline_zoos, comparison = group_black_box_scores(baseline), {}
    for name, members in group_black_box_scores(tuned).items():
        difference = compare_tables(members, baseline_zoos[name], "success")
        effect_difference = compare_tables(members, baseline_zoos[name], "effect")
        comparison[name] = ZooComparison(
            tuned=tuned_rates[name]["success"],
            official=baseline_rates[name]["success"],
            difference=serialize_fields(DIFFERENCE_KEYS, difference),
            effect=RateComparison(
                tuned=tuned_rates[name]["effect"],
                official=baseline_rates[name]["effect"],
                difference=serialize_fields(DIFFERENCE_KEYS, effect_difference),
            ),
        )
    return comparison


def run_holdout_comparison(runner: AttackRunner, tuned: Attack, baseline: Attack) -> dict[str, ZooComparison]:
    """Score both attacks on every image and member. The tuned attack's images become the run's."""
    jobs = {get_attack_key(baseline): (baseline, False), get_attack_key(tuned): (tuned, True)}.values()
    gradient_count = sum(runner.count_pending_gradients(*job) for job in jobs)
    with runner.plan_phase("Comparing with the baseline", [baseline, tuned], gradient_count) as phase:
        tables = [runner.run_attack(phase, *job) for job in jobs]
    return _compare_scores(tables[-1], tables[0])
