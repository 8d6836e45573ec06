"""Compiles an attack's step, forward and backward, as one graph."""

import logging
import time
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from dpo_lightning.core.chunking import is_out_of_memory
from dpo_lightning.exceptions import format_error

logger = logging.getLogger(__name__)

MIN_SIGN_AGREEMENT = 0.6
"""The fraction of a compiled result's signs that must match the eager one's. Rounding to bfloat16 alone leaves 0.79 on
a ResNet-50, and an unrelated result has 0.5."""


def _describe_leaf(leaf: Any) -> Hashable:
    """Return what a compiled graph assumes of one argument."""
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype, leaf.device
    return repr(leaf) if isinstance(leaf, str | int | float | None) else id(leaf)


def _validate_outputs(actual: list[Any], expected: list[Any]) -> None:
    for compiled, eager in zip(actual, expected, strict=True):
        if not isinstance(eager, Tensor):
            continue
        if (agreement := float((compiled.float().sign() == eager.float().sign()).float().mean())) < MIN_SIGN_AGREEMENT:
            raise RuntimeError(f"only {agreement:.0%} of the compiled step's signs match the eager step's")


def is_tracing() -> bool:
    """Return whether `trace_function` is recording the current operations."""
    return get_proxy_mode() is not None


def trace_function(function: Callable[..., Any], tensors: list[Tensor]) -> fx.GraphModule:
    """Trace `function(*tensors)` on fake tensors, to a graph of ATen operations that returns the result's leaves."""
    trace = make_fx(lambda *inputs: tree_leaves(function(*inputs)), tracing_mode="fake", _allow_non_fake_inputs=True)
    traced = trace(*(tensor.detach() for tensor in tensors))
    for node in traced.graph.nodes:
        # A `reshape` was recorded as a view wherever the strides allowed it, but the compiler may choose other strides.
        if node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
            node.target = torch.ops.aten.reshape.default
    traced.graph.eliminate_dead_code()
    traced.recompile()
    return traced


@dataclass
class GraphCompiler:
    """Compiles functions whose arguments are nested containers of tensors, and falls back to eager execution.

    A function is first traced to ATen operations, which unrolls `torch.autograd.grad`, hooks and custom backward
    passes. `torch.compile` then gets one flat graph. Its cache on disk serves later processes.

    Args:
        batch_size: The number of images for which a whole step is compiled. With None, the unit is the gradient of a
            chunk, and one graph serves every batch size, N and value of the tunable parameters.
        backend: The backend of `torch.compile`.

    Attributes:
        error: Why compilation failed, if it did. Every later call then runs eagerly.
        seconds: The time spent compiling.
    """

    batch_size: int | None = None
    backend: str | Callable[..., Any] = "inductor"
    error: str | None = field(default=None, init=False)
    seconds: float = field(default=0.0, init=False)
    # An entry keeps its arguments' objects alive, so that no other object takes an `id` in its key.
    _graphs: dict[Hashable, tuple[Callable[..., Any], Any, list[Any]]] = field(default_factory=dict, init=False)

    @property
    def is_enabled(self) -> bool:
        """Whether compilation has not failed."""
        return self.error is None

    @property
    def graph_count(self) -> int:
        """The number of graphs compiled so far."""
        return len(self._graphs)

    def run[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return `function(*arguments)`. Tensors are inputs of the graph. Any other change compiles a new one."""
        leaves, structure = tree_flatten(arguments)
        tensors = [leaf.contiguous() for leaf in leaves if isinstance(leaf, Tensor)]
        key = (function, str(structure), *map(_describe_leaf, leaves))
        if key in self._graphs:
            graph, output_structure, _ = self._graphs[key]
            result: Result = tree_unflatten(graph(*tensors), output_structure)
            return result

        def call_function(*inputs: Tensor) -> Result:
            remaining = iter(inputs)
            merged = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            return function(*tree_unflatten(merged, structure))

        result = call_function(*tensors)
        if self.is_enabled and (compiled := self._compile(call_function, tensors, tree_leaves(result))) is not None:
            objects = [leaf for leaf in leaves if not isinstance(leaf, Tensor)]
            self._graphs[key] = compiled, tree_flatten(result)[1], objects
        return result

    def _compile(
        self, function: Callable[..., Any], tensors: list[Tensor], expected: list[Tensor]
    ) -> Callable[..., Any] | None:
        start = time.perf_counter()
        try:
            with warnings.catch_warnings(action="ignore"):
                graph = trace_function(function, tensors)
                compiled = torch.compile(graph, fullgraph=True, dynamic=False, backend=self.backend)
                _validate_outputs(compiled(*tensors), expected)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.error = format_error(error)
            logger.warning("Compilation failed, so the attack runs eagerly: %s", self.error)
            logger.debug("The compiler's traceback:", exc_info=True)
            return None
        finally:
            self.seconds += time.perf_counter() - start
        return compiled
