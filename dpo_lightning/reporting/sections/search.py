"""The sections of `optimize`: the rates of the tuned attack, and the search that chose its values."""

from dpo_lightning.exceptions import format_count
from dpo_lightning.metrics.intervals import Difference
from dpo_lightning.metrics.patterns import format_difference
from dpo_lightning.reporting.formatting import (
    format_point,
    format_rate,
    format_value,
    get_effect_name,
    has_linf_norm,
    is_scored_on_tuning_images,
)
from dpo_lightning.reporting.sections.rates import RateSections
from dpo_lightning.reporting.tables import Table


class SearchSections(RateSections):
    """The sections of a run of `optimize`."""

    captions = {"search": "The mean success rate on the validation zoo, against each parameter."}

    def format_image_count(self) -> str:
        noun = "tuning image" if is_scored_on_tuning_images(self.summary) else "held-out image"
        return format_count(self.summary["data"]["images"], noun)

    def _describe_gain(self) -> str:
        search = self.summary["search"]
        if search["is_official"]:
            return f"These are the {search['baseline']} values."
        if (comparison := search["comparison"].get("test")) is None:
            return "The search had no test zoo to confirm a gain on."
        rate_name = get_effect_name(self.summary) if "effect" in comparison else "all-images success rate"
        difference = Difference(**comparison.get("effect", comparison)["difference"])
        conclusion = "no gain or loss is shown, as the interval holds zero"
        if difference.is_significant:
            conclusion = "a gain" if difference.low > 0 else "a loss"
        result = f"{format_difference(difference)} against the {search['baseline']} values"
        return f"On the test zoo the {rate_name} is {result}: {conclusion}."

    def format_headline(self) -> str:
        search = self.summary["search"]
        sentences = [
            f"The {search['method']} search chose {format_point(search['best'], has_linf_norm(self.summary))}."
        ]
        if is_scored_on_tuning_images(self.summary):
            sentences.append("All rates are on the tuning images, as in the paper's protocol.")
        return " ".join([*sentences, self._describe_gain(), super().format_headline()])

    def _create_effects_table(self) -> Table:
        """Rank the parameters whose interval excludes zero. The others follow, without a worst value."""
        search, is_linf, rows = self.summary["search"], has_linf_norm(self.summary), []
        effects = search.get("effects", {})
        for name in sorted(effects, key=lambda name: -effects[name]["difference"] * (effects[name]["low"] > 0)):
            effect = effects[name]
            worst = format_value(name, effect["worst_value"], is_linf) if effect["low"] > 0 else "no effect is shown"
            difference = Difference(effect["difference"], effect["low"], effect["high"], 0)
            rows.append([name, format_value(name, search["best"][name], is_linf), worst, format_difference(difference)])
        title = "Each parameter's fitted effect on the validation rate, on the tuning images"
        return Table(title, ["parameter", "chosen", "worst", "largest difference"], rows)

    def create_details(self) -> list[Table]:
        search, is_linf = self.summary["search"], has_linf_norm(self.summary)
        zoos = self.summary["zoos"]
        comparisons = [
            [
                zoo,
                format_rate(zoos[zoo]["clean_accuracy"]) if zoo in zoos else "",
                format_rate(comparison["tuned"]),
                format_rate(comparison["official"]),
                format_difference(Difference(**comparison["difference"])),
            ]
            for zoo, comparison in search["comparison"].items()
        ]
        trials = [
            [
                format_point({name: trial[name] for name in search["best"]}, is_linf) + " (chosen)" * trial["best"],
                f"{trial['images']:,}",
                f"{trial['gradients']:,}",
                format_rate(trial, counts=False),
            ]
            for trial in search["trials"]
        ]
        title = f"Tuned against {search['baseline']} values, by the all-images success rate, paired by image"
        return [
            Table(title, ["zoo", "clean accuracy", "tuned", search["baseline"], "difference"], comparisons),
            self._create_effects_table(),
            Table("Every candidate, in order", ["candidate", "images", "gradients", "validation success"], trials),
        ]
