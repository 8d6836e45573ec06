"""Each refinement's time per gradient, as a multiple of the plain surrogate's. Both run as `predict` prepares them."""

import argparse
import statistics
import time
from functools import partial

from common import DEVICE, R50, VIT, describe_hardware, load_images, measure_seconds

import dpo_lightning as dpo
from dpo_lightning.acceleration.precision import allow_tf32
from dpo_lightning.core.pool import MemoryPool
from dpo_lightning.core.refinements import BPA, CFM, FPR, PNA, SGM, TGR, FeatureDecay, Ghost, GradientBlur, LinBP
from dpo_lightning.core.step import run_step
from dpo_lightning.engine.surrogate import PlannedWork, Surrogate

REFINEMENTS = {
    R50: [SGM(), BPA(), LinBP(), Ghost(), CFM(), FeatureDecay(), GradientBlur()],
    VIT: [SGM(0.6), PNA(), TGR(), FPR(), CFM(), FeatureDecay()],
}
WARMUP_STEPS = 2
"""These pack the weights, and compile the first step and the later ones, which differ for FPR."""


def measure_cpu_seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def prepare_steps(surrogate, refinements, pixels, labels):
    """Return a function that takes some more steps of MI-FGSM with `refinements`, and the attack's cost of one."""
    attack, ids = dpo.Attack(steps=10, refinements=refinements), [str(index) for index in range(len(pixels))]
    prepared = surrogate.prepare(PlannedWork([attack], batch_size=len(pixels)), attack)
    chunker, compiler = prepared.chunker, prepared.compiler
    inputs, state = attack.create_step(prepared.network, pixels, dpo.Goal(labels), ids, MemoryPool(ids, pixels))

    def take_steps(count):
        nonlocal state
        with allow_tf32():
            for _ in range(count):
                state = run_step(inputs, state, chunker, compiler)

    take_steps(WARMUP_STEPS)
    if fallbacks := prepared.describe_execution()["fallbacks"] or (compiler and compiler.error):
        raise SystemExit(f"{refinements} left the fast path: {fallbacks}")
    return take_steps, attack.cost // attack.steps


def main():
    is_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(REFINEMENTS), default=list(REFINEMENTS))
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the refinements to time, such as SGM CFM")
    parser.add_argument("--images", type=int, default=128 if is_gpu else 4)
    parser.add_argument("--steps", type=int, default=5 if is_gpu else 1, help="steps in each timing")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="use process CPU time, for a CPU that is not idle")
    options = parser.parse_args()
    measure = measure_cpu_seconds if options.cpu_time else measure_seconds
    pixels, labels = load_images("sample", options.images)
    print(f"{describe_hardware()}. Medians of {options.repeats} interleaved pairs; setup is not timed.\n")
    print("| Surrogate | Refinement | Plain, ms | Refined, ms | Ratio | Range | Counted passes |")
    print("|---|---|---|---|---|---|---|")
    for model in options.models:
        surrogate = Surrogate([dpo.ModelSpec(model)], pixels[:2] / 255, "float32", options.compile)
        take_plain_steps, _ = prepare_steps(surrogate, [], pixels, labels)
        for refinement in REFINEMENTS[model]:
            name = type(refinement).__name__
            if options.only and name not in options.only:
                continue
            take_refined_steps, passes = prepare_steps(surrogate, [refinement], pixels, labels)
            functions = [partial(function, options.steps) for function in (take_plain_steps, take_refined_steps)]
            pairs = [[measure(function) for function in functions] for _ in range(options.repeats)]
            ratios, gradient_count = [refined / plain for plain, refined in pairs], options.steps * options.images
            plain, refined = (1000 * statistics.median(times) / gradient_count for times in zip(*pairs, strict=True))
            print(
                f"| {model} | {name} | {plain:.3g} | {refined:.3g} | {statistics.median(ratios):.2f} "
                f"| {min(ratios):.2f} to {max(ratios):.2f} | {passes} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
