"""`BackboneRunner`: the one owner of the hooks on a backbone, and the way to run all or part of it.

No family's layer loop is rewritten. The runner hooks each decoder layer's `forward`, and a caller describes its pass
with a `LayerPass`, which is kept per thread. `readout` gets logits the same way, so the final norm, scaling and caps
are the family's own.
"""

import copy
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from .caches import fork_layer
from .hooks import (
    LayerCall,
    LayerHook,
    LinearOverride,
    StopPass,
    hook_linears,
    intercepting_layers,
    is_overridable,
    overriding_linears,
)
from .layer_pass import LayerPass
from .linears import HeadSubset, few_rows_product
from .padding import Padding
from .structure import decoder_layers, decoder_of, embed, embedding_arguments


class BackboneRunner:
    """Runs a causal LM through its own `forward`, so that masks, positions, norm and head stay the family's own."""

    def __init__(self, backbone: PreTrainedModel) -> None:
        self.backbone, self.decoder = backbone, decoder_of(backbone)
        self.takes_positions = "position_ids" in inspect.signature(backbone.forward).parameters
        self.depth = len(layers := decoder_layers(backbone))
        for index, layer in enumerate(layers):
            if not isinstance(layer.forward, LayerHook):
                layer.forward = LayerHook(layer, index)

    def embed(self, ids: Tensor) -> Tensor:
        return embed(self.backbone, ids)

    def run(
        self, tokens: Tensor, inputs: dict[str, Any], layer_pass: LayerPass | None = None, *, logits: bool = False
    ) -> Tensor:
        """One pass over ids `[B, T]` or embeddings `[B, T, D]`, with the backbone's other `inputs`.

        Returns the states after the final norm, or the `logits`. A pass that was stopped returns `layer_pass.output`.
        """
        module, result = (self.backbone, "logits") if logits else (self.decoder, "last_hidden_state")
        fed = embedding_arguments(self.backbone, tokens) if tokens.is_floating_point() else {"input_ids": tokens}
        if layer_pass is None:
            # In a compiled step, an interceptor in another thread would otherwise break the graph.
            with intercepting_layers(None) if torch.compiler.is_dynamo_compiling() else nullcontext():
                return getattr(module(**fed, **inputs, return_dict=True), result)
        with intercepting_layers(partial(self._run_layer, layer_pass)), overriding_linears(_override_for(layer_pass)):
            try:
                return getattr(module(**fed, **inputs, return_dict=True), result)
            except StopPass:
                return layer_pass.output

    def readout(self, states: Tensor, head_subset: HeadSubset | None = None) -> Tensor:
        """Raw layer outputs `[..., D]` to logits `[..., V]`, through the family's own norm, head, scaling and caps."""
        with overriding_linears(None if head_subset is None else partial(_head_rows, head_subset)):
            return self._after_layers(self.backbone, states, "logits")

    def final_norm(self, states: Tensor) -> Tensor:
        """Raw layer outputs `[..., D]` through the family's own final norm."""
        return self._after_layers(self.decoder, states, "last_hidden_state")

    def find_final_norm(self, states: Tensor, logits: Tensor, head: Callable[[Tensor], Tensor]) -> nn.Module | None:
        """The module after which `head` gives exactly `readout`'s `logits`. A family that scales or caps has none."""
        for module in self.decoder.children():
            shapes = {weight.shape for weight in module.parameters()}
            if type(module).__name__.endswith("Norm") and shapes == {states.shape[-1:]}:
                direct = head(module(states))
                if direct.dtype == logits.dtype and torch.equal(direct.to(logits.device), logits):
                    return module
        return None

    def head_subset(self, ids: Tensor) -> HeadSubset | None:
        """The LM head's rows `ids`. None if the head is adapted, quantized or offloaded."""
        hook_linears([head := self.backbone.get_output_embeddings()])
        return HeadSubset(head, ids) if is_overridable(head) else None

    def prepare_few_tokens(self) -> bool:
        """Whether `LayerPass.few_tokens` may be set, for the backbone's present device and dtype."""
        weight, backends = next(self.backbone.parameters()), torch.backends
        has_libraries = backends.mkl.is_available() and backends.mkldnn.is_available()
        if is_faster := has_libraries and weight.is_cpu and weight.dtype == torch.float32:
            hook_linears(self.backbone.modules())
        return is_faster

    def _after_layers(self, module: PreTrainedModel, states: Tensor, result: str) -> Tensor:
        tokens = states.reshape(-1, 1, states.shape[-1])
        with intercepting_layers(lambda call, _: tokens):
            inputs = embedding_arguments(module, torch.zeros_like(tokens))
            # Without a cache, the mask code would sync with the device to look for packed sequences.
            output = module(**inputs, use_cache=True, return_dict=True)[result]
        return output.view(*states.shape[:-1], output.shape[-1])

    def _run_layer(self, layer_pass: LayerPass, call: LayerCall, states: Tensor) -> Tensor:
        layer, exits = call.hook.index, layer_pass.exits
        if layer < layer_pass.first_layer:
            return states
        if layer == layer_pass.first_layer and layer_pass.first_input is not None:
            states = layer_pass.first_input
        if exits is not None and exits.all_exited:
            _write_keys_and_values(call, output := states)
        else:
            output = (_checkpointed if layer_pass.checkpoint else _compute)(call, states, layer_pass.padding)
            if exits is not None:
                output = exits.after_layer(layer, states, output)
        stops = layer_pass.stop_after is not None and layer_pass.stop_after(layer, output)
        if exits is not None and layer == self.depth - 1 and not stops:
            output = exits.mapped(output)
        layer_pass.output, layer_pass.depth = output, layer + 1
        if layer_pass.record:
            layer_pass.hidden_states = [*(layer_pass.hidden_states or [states]), output]
        if stops:
            raise StopPass
        return output


def _compute(call: LayerCall, states: Tensor, padding: Padding | None) -> Tensor:
    if padding is None:
        return call.run(states)
    with padding.left_out(call.hook.module, states.shape[-1]):
        return call.run(states)


def _checkpointed(call: LayerCall, states: Tensor, padding: Padding | None) -> Tensor:
    """The recomputation must see this layer's cache as the first run did, and must not append to the live one."""

    def snapshot(cache: Any) -> Any:
        if cache is None:
            return None
        fork = copy.copy(cache)
        fork.layers = [fork_layer(layer) if i == index else layer for i, layer in enumerate(cache.layers)]
        return fork

    def run(states: Tensor) -> Tensor:
        return _compute(first_call.pop() if first_call else call.with_cache(snapshot(before)), states, padding)

    index, first_call = call.hook.index, [call]
    before = snapshot(call.cache)
    return checkpoint(run, states, use_reentrant=False)


def _head_rows(subset: HeadSubset, linear: nn.Linear, input: Tensor) -> Tensor | None:
    return subset.full_width_logits(input) if linear is subset.head else None


def _override_for(layer_pass: LayerPass) -> LinearOverride | None:
    subset, exits = layer_pass.head_subset, layer_pass.exits
    if subset is not None and exits is not None:
        return lambda linear, input: _head_rows(subset, linear, input) if exits.all_exited else None
    return few_rows_product if layer_pass.few_tokens else None


def _write_keys_and_values(call: LayerCall, states: Tensor) -> None:
    """All that a skipped layer must do, without the projections that only its queries need."""
    if call.hook.query_linears is None:
        call.hook.query_linears = _find_query_linears(call, states)
    with overriding_linears(partial(_constant_output, call.hook.query_linears, 0.0)):
        call.run_until_cache_update(states, call.cache.update)


def _constant_output(chosen: set[nn.Linear], value: float, linear: nn.Linear, input: Tensor) -> Tensor | None:
    return input.new_full((*input.shape[:-1], linear.out_features), value) if linear in chosen else None


def _find_query_linears(call: LayerCall, states: Tensor) -> set[nn.Linear]:
    """Those that run before the cache is written, and whose output can be NaN without changing what is written."""
    hook_linears(call.hook.module.modules())

    def written(override: LinearOverride) -> list[Tensor]:
        arguments: list[Any] = []
        with overriding_linears(override):
            call.run_until_cache_update(states, lambda *args, **kwargs: arguments.extend([*args, *kwargs.values()]))
        return [value for value in arguments if isinstance(value, Tensor)]

    used: list[nn.Linear] = []
    expected = written(lambda linear, _: used.append(linear))

    def is_unneeded(linear: nn.Linear) -> bool:
        poisoned = written(partial(_constant_output, {linear}, torch.nan))
        return all(torch.equal(*pair) for pair in zip(expected, poisoned, strict=True))

    return set(filter(is_unneeded, used)) if expected else set()
