"""Split a command's wall time into model passes and overhead. Run it on an idle machine.

    python benchmarks/whole_run.py predict --config bsr_r50.yaml --output /tmp/timed

It takes any command line of `dpo-lightning`, or a Python script, and runs it in this process with a timer around each
part. Its last line is JSON, in seconds.
"""

# ruff: noqa: E402 (the imports are timed too)
import time

START = time.perf_counter()

import json
import resource
import runpy
import sys
from collections import Counter

import torch

from dpo_lightning.acceleration import compiler
from dpo_lightning.cli import main
from dpo_lightning.engine import datamodule, model_cache, surrogate, victims, writer
from dpo_lightning.models import factory

durations = Counter({"imports": time.perf_counter() - START})
active = []


def add_timer(owner, name, part):
    """Add a function's time to `part`, excluding the timed functions that it calls."""
    inner = getattr(owner, name)

    def call_with_timer(*args, **kwargs):
        active.append(part)
        start = time.perf_counter()
        try:
            return inner(*args, **kwargs)
        finally:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            durations[active.pop()] += (seconds := time.perf_counter() - start)
            if active:
                durations[active[-1]] -= seconds

    setattr(owner, name, call_with_timer)


add_timer(surrogate.PreparedSurrogate, "run_attack", "attack")
add_timer(victims.Victims, "score_block", "scoring")
add_timer(surrogate.Surrogate, "predict_classes", "scoring")
add_timer(surrogate.Surrogate, "__init__", "loading models")
add_timer(model_cache.ModelCache, "load_model", "loading models")
add_timer(factory.NetworkCache, "find_common_size", "loading models")
add_timer(surrogate.Surrogate, "prepare", "rewriting models")
add_timer(compiler.GraphCompiler, "_compile", "compiling")
add_timer(model_cache, "accelerate", "rewriting models")
add_timer(datamodule.ImageData, "load_images", "reading data")
add_timer(writer.ImageWriter, "on_predict_batch_end", "saving")
add_timer(writer.ImageWriter, "on_predict_epoch_end", "saving")

if sys.argv[1].endswith(".py"):
    runpy.run_path(sys.argv[1], run_name="__main__")
else:
    main.main(sys.argv[1:])
total = time.perf_counter() - START
durations["other"] = total - durations.total()
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(json.dumps({part: round(t, 2) for part, t in [("total", total), *durations.most_common(), ("peak MB", peak)]}))
