"""The graphs that a micro-batch runs: one adds to the gradients, the others evaluate."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from tqdm import tqdm  # type: ignore[import-untyped]

import ferrule
from ferrule import passes
from ferrule.cli.common import parse_provider
from ferrule.errors import InvalidArgument
from ferrule.formats import Declaration, read_model
from ferrule.graph import Array, Builder, Constant, DType, Graph, Node, TensorType, Value, dims
from ferrule.providers import move
from ferrule.runtime import Function, Runtime
from ferrule_ep_training.gradients import differentiate, second_half
from ferrule_ep_training.models.config import MODEL_FILE
from ferrule_ep_training.models.network import Network
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.step.batches import micro_batches, worker_share
from ferrule_ep_training.step.collectives import Collectives
from ferrule_ep_training.step.dropout import dropout_keys, hash_dropouts, switch_dropouts
from ferrule_ep_training.step.memory import peak_bytes
from ferrule_ep_training.step.output_layer import LINEAR_CROSS_ENTROPY
from ferrule_ep_training.step.process_group import ProcessGroup
from ferrule_ep_training.step.recompute import recompute, recompute_cheaply
from ferrule_ep_training.step.sharding import Held
from ferrule_ep_training.step.stages import Scratch, StagedFunction, stand_ins
from ferrule_ep_training.step.state import TrainingState
from ferrule_ep_training.tasks.base import Task

_SCALAR = TensorType(DType.FLOAT, [])
# What one more pass costs, in tokens. A CPU reads the weights and gradients again; a GPU also wants large launches.
_HOST_OVERHEAD = 64
_DEVICE_OVERHEAD = 1024
LARGE_MODEL = 1 << 28  # Weights. From here on, activations are worth a few percent of the time.
_MOST_WAITING = 4  # Full micro-batches whose activations may be kept at once.

Run: TypeAlias = Callable[..., list[Any]]  # Takes a micro-batch, any further inputs, and `is_last`.
Finish: TypeAlias = Callable[[Sequence[Array]], object]  # Takes the micro-batch with its targets.

half_products = passes.Rewrites("mixed precision")


@half_products("MatMul")
def round_factors(g: Builder, node: Node) -> Value | None:
    if node.output.dtype is not DType.FLOAT or not any(value.rank == 2 for value in node.operands):
        return None  # Attention scores and position angles need all their bits.
    a, b = (g.Cast(value, to=DType.BFLOAT16) for value in node.operands)
    return g.Cast(a @ b, to=DType.FLOAT)


def open_runtime(settings: Settings) -> tuple[Runtime, bool]:
    """The runtime, and whether its graphs should ask for bfloat16 products."""
    name, options = parse_provider(settings.provider)
    casts = settings.precision == "bfloat16" and ferrule.has_kernel(name, "MatMul", types=["bfloat16"])
    if settings.precision == "bfloat16" and not casts:
        if "precision" in ferrule.get_manifest(name).options:
            options = {"precision": "bfloat16", **options}
        warnings.warn(f"'{name}' has no bfloat16 product of tensors that change, so those stay float32", stacklevel=2)
    return Runtime([(name, options)], settings.threads), casts


class Passes:
    """Runs a task's graphs, alone or as one of a group. Each takes a micro-batch, and then the weights.

    With no `state` nothing is trained, and the weights are constants. `start` is the model as it was before training.
    """

    def __init__(
        self,
        runtime: Runtime,
        network: Network,
        task: Task,
        settings: Settings,
        group: ProcessGroup | None = None,
        state: TrainingState | None = None,
        start: Network | None = None,
        collectives: Collectives | None = None,
        *,
        casts: bool = False,
    ) -> None:
        self._runtime = runtime
        self._network = network
        self._task = task
        self._settings = settings
        self._group = group or ProcessGroup(print, bool)
        self._state = state
        self._collectives = collectives
        self._scratch = Scratch()
        self._start = start
        self._casts = casts
        self._is_large = sum(weight.size for weight in network.weights.values()) > LARGE_MODEL
        self._sites = sum(node.op == "Dropout" for node in network.model.graph.nodes)
        self._parts: dict[str, tuple[Run, list[Declaration], list[str]]] = {}
        self._second_halves: list[Function] = []
        self.workers = self._group.size
        self.shows_progress = False
        self.has_reference = start is not None

    def pieces(self, lengths: Array) -> Iterable[Array]:
        """The positions in `lengths` of each of this worker's micro-batches."""
        overhead = _HOST_OVERHEAD if self._runtime.device is None else _DEVICE_OVERHEAD
        most = self._settings.micro_batch_tokens
        mine = worker_share(lengths, self._group.rank, self.workers, most, overhead) if len(lengths) else lengths
        cuts = micro_batches(lengths[mine], most, overhead, may_pad=self._task.may_pad)
        pieces = [mine[cut] for cut in cuts]
        return tqdm(pieces, unit=" passes", leave=False, disable=None) if self.shows_progress else pieces

    def gather(self, item: Any) -> list[Any]:
        if self._collectives is not None:
            self._collectives.take_turn(None)
        return self._group.gather(item)

    def gather_in_order(self, mine: dict[int, Any]) -> list[Any]:
        """All workers' items, each of which has its position."""
        found = {position: item for part in self.gather(mine) for position, item in part.items()}
        return [found[position] for position in range(len(found))]

    def _held(self, network: Network, fed: int, *, has_gradients: bool) -> dict[int, Held]:
        """The inputs that come from the state, by position. The keys and the scale lie before the gradients."""
        places = [("parameters", name) for name in network.parameters] + [("frozen", name) for name in network.frozen]
        found = dict(enumerate(places, fed))
        if has_gradients:
            found.update(enumerate((("gradients", name) for name in network.parameters), fed + len(places) + 2))
        held = {}
        for position, (where, name) in found.items():
            store = getattr(self._state, where)
            held[position] = Held(where, name, store.buckets.number[name], store.is_split, network.packings.get(name))
        return held

    def _compile(
        self,
        network: Network,
        graph: Graph,
        fed: int,
        finish: Callable[[Graph], None] | None,
        *,
        has_gradients: bool = False,
    ) -> Run:
        """It returns no gradients, but adds them to the state."""
        held = self._held(network, fed, has_gradients=has_gradients)
        count = len(network.weights)
        state = self._state
        has_stages = state is not None and has_gradients and (len(state.gradients.buckets.all) > 1 or self._is_large)
        if has_stages or any(found.is_split or found.packing for found in held.values()):
            assert state is not None and self._collectives is not None
            staged = StagedFunction(self._runtime, graph, finish, held, state, self._collectives, self._scratch)
            blanks = stand_ins([network.weights[found.name].shape for found in held.values()])
            return lambda batch, *more, is_last=False: staged(
                [*batch, *blanks[:count], *more, *blanks[count:]], is_last=is_last
            )
        function = self._runtime.compile(graph, finish)
        tensors = [getattr(state, found.store).views[found.name] for found in held.values()]
        sums = tensors[count:]
        return lambda batch, *more, is_last=False: function([*batch, *tensors[:count], *more, *sums], sums)[len(sums) :]

    def _compile_forward(self, network: Network, *, has_dropout: bool = False) -> Run:
        graph = self._task.graph(network)
        fed = len(graph.inputs) - len(network.weights)
        self._switch_dropouts(graph, is_training=has_dropout)

        def finish(typed: Graph) -> None:
            if has_dropout:
                _hash_dropouts(typed, typed.inputs[-1])
            self._add_loss(typed, fed, with_readout=True)
            _split_output_layer(typed)
            if has_dropout and self._casts:
                _round_products(typed)

        return self._compile(network, graph, fed, finish)

    def _switch_dropouts(self, graph: Graph, *, is_training: bool) -> None:
        switch_dropouts(graph, self._settings.dropout if is_training else None, is_training=is_training)
        if is_training:
            graph.inputs.append(Value("dropout keys", TensorType(DType.UINT32, [self._sites, dims.symbol("keys")])))

    def _add_loss(self, graph: Graph, fed: int, *, with_readout: bool = False) -> None:
        with Builder(graph) as g:
            results = [self._task.loss(g, graph.outputs, graph.inputs[:fed])]
            results += self._task.readout(g, graph.outputs, graph.inputs[:fed]) if with_readout else []
        graph.nodes += g.nodes
        graph.set_outputs(results)
        graph.remove_dead_nodes()

    @functools.cached_property
    def _evaluate(self) -> Run:
        return self._compile_forward(self._network)

    @functools.cached_property
    def _rehearse(self) -> Run:
        return self._compile_forward(self._network, has_dropout=True)

    @functools.cached_property
    def _evaluate_start(self) -> Run:
        assert self._start is not None
        return self._compile_forward(self._start)

    @functools.cached_property
    def _train(self) -> Run:
        def finish(typed: Graph) -> None:
            self._add_backward(typed)

        graph = self._training_graph()
        return self._compile(self._network, graph, self._fed(graph), finish, has_gradients=True)

    def _fed(self, training: Graph) -> int:
        return len(training.inputs) - len(self._network.weights) - len(self._network.parameters) - 2

    def _training_graph(self) -> Graph:
        """It also takes keys, a scale and the gradients."""
        graph = self._task.graph(self._network)
        sums = [Value(f"{name}.gradient", weight.type) for name, weight in self._network.parameters.items()]
        self._switch_dropouts(graph, is_training=True)
        graph.inputs += [Value("loss scale", _SCALAR), *sums]
        return graph

    @functools.cached_property
    def _train_until_loss(self) -> Function:
        return self._runtime.compile(self._training_graph(), self._keep_first_half)

    def _keep_first_half(self, graph: Graph) -> None:
        """It then gives the readout, the activations, and which of `_second_halves` takes them."""
        (readout,), forward = self._add_backward(graph, with_readout=True)
        late = {value for value in graph.inputs if value.name.startswith("target.")}
        for node in forward:
            if not late.isdisjoint(node.operands):
                late.update(node.outputs)
        graph.set_outputs(graph.outputs[:-1])  # Without the loss.
        saved, rest = second_half(graph, {node for node in forward if late.isdisjoint(node.outputs)})
        self._second_halves.append(self._runtime.compile(rest))
        graph.set_outputs([readout, *saved, Value.of(Constant.of(len(self._second_halves) - 1, DType.INT64))])
        graph.remove_dead_nodes()

    def _add_backward(self, graph: Graph, *, with_readout: bool = False) -> tuple[list[Value], list[Node]]:
        """Returns the readout, and the nodes of the forward pass."""
        fed = self._fed(graph)
        weights = graph.inputs[fed:][: len(self._network.weights)]
        parameters = weights[: len(self._network.parameters)]
        keys, scale, *sums = graph.inputs[fed + len(weights) :]
        _hash_dropouts(graph, keys)
        self._add_loss(graph, fed, with_readout=with_readout)
        passes.optimize(graph, 2)  # Fused operators have the better gradients.
        loss, *readout = graph.outputs
        forward = list(graph.nodes)
        totals = differentiate(graph, {loss: scale}, parameters, into=sums)
        if totals == sums:
            raise InvalidArgument("the loss does not depend on any of the trained weights")
        graph.set_outputs([*filter(None, totals), loss])
        if self._settings.recompute:
            recompute(graph, len(forward))
        elif not with_readout and self._is_large:
            recompute_cheaply(graph, len(forward), weights)
        _split_output_layer(graph)
        if self._casts:
            _round_products(graph)
        return readout, forward

    def _keys_and_scale(self, rows: Array, step: int, scale: float) -> tuple[Array, Array]:
        return dropout_keys(self._settings.seed, step, rows, self._sites), np.array(scale, np.float32)

    def accumulate(self, batch: Sequence[Array], rows: Array, step: int, scale: float, *, is_last: bool = False) -> Any:
        """Add `scale` times the gradients of the summed loss, and return that sum, which may lie on the device.

        In a worker's last pass of a step, the gradients leave for the others as they become whole.
        """
        return self._train(batch, *self._keys_and_scale(rows, step, scale), is_last=is_last)[-1]

    def forward(self, batch: Sequence[Array]) -> list[Array]:
        """The summed loss, and then the task's readout."""
        return _on_host(self._evaluate(batch))

    def begin(self, batch: Sequence[Array], rows: Array, step: int, tokens: int) -> tuple[Array, Finish]:
        """A training pass whose targets depend on its readout. Returns that, and what finishes the pass.

        `tokens` are those of all passes that wait at once. Many, or rewritten ones, keep no activations and run twice.
        """
        settings = self._settings
        state = self._state
        assert state is not None
        keys, scale = self._keys_and_scale(rows, step, 1)
        is_rewritten = settings.recompute or self._casts or state.is_split or self._network.packings
        if tokens > _MOST_WAITING * settings.micro_batch_tokens or is_rewritten:
            return move(self._rehearse(batch, keys)[1], None), lambda whole: self.accumulate(whole, rows, step, 1)
        views = state.parameters.views | state.frozen.views
        weights = [views[name] for name in self._network.weights]
        sums = [state.gradients.views[name] for name in self._network.parameters]
        readout, *saved, which = self._train_until_loss([*batch, *weights, keys, scale, *sums])
        rest = self._second_halves[int(move(which, None))]
        return move(readout, None), lambda whole: rest([*whole, *weights, keys, scale, *sums, *saved], sums)

    def reference(self, batch: Sequence[Array]) -> list[Array]:
        """As `forward`, for the model before training."""
        return _on_host(self._evaluate_start(batch))

    def call(self, file: str, feed: Mapping[str, Array]) -> dict[str, Array]:
        """Run a graph that lies beside the model, with the weights as they are now."""
        if file not in self._parts:
            model = self._network.model if file == MODEL_FILE else read_model(self._task.path.with_name(file))
            outputs = [found.name for found in model.outputs]
            graph = self._network.graph(outputs, model=model)
            switch_dropouts(graph, None, is_training=False)
            self._parts[file] = self._compile(self._network, graph, len(model.inputs), None), model.inputs, outputs
        function, inputs, outputs = self._parts[file]
        arrays = [np.ascontiguousarray(feed[found.name]) for found in inputs]
        return dict(zip(outputs, _on_host(function(arrays)), strict=True))

    def activation_bytes(self, batch: Sequence[Array]) -> int:
        """About how much a training pass on this micro-batch needs. Nothing is compiled or run."""
        weights = stand_ins([weight.shape for weight in self._network.weights.values()])
        more = self._keys_and_scale(np.arange(len(batch[0])), 1, 1)
        inputs = [*batch, *weights, *more, *weights[: len(self._network.parameters)]]

        def measure(graph: Graph) -> None:
            self._add_backward(graph)
            raise _Measured(peak_bytes(graph, [x.shape for x in inputs]))

        try:
            self._runtime.compile(self._training_graph(), measure)(inputs)
        except _Measured as found:
            return int(found.args[0])
        raise AssertionError("the graph was not typed")


class _Measured(BaseException):
    """Leaves the compiler with the figure, past its handlers for errors."""


def _on_host(results: Sequence[Any]) -> list[Array]:
    return [move(result, None) for result in results]


def _hash_dropouts(graph: Graph, keys: Value) -> None:
    Builder(graph).check.equal(keys.shape[1], graph.inputs[0].shape[0] + 1, "each sample needs a key")
    graph.refresh_types()
    hash_dropouts(graph, keys)


def _split_output_layer(graph: Graph) -> None:
    """So that later passes see its products."""
    if any(node.op == LINEAR_CROSS_ENTROPY for node in graph.nodes):
        passes.decompose(graph, lambda node: node.op == LINEAR_CROSS_ENTROPY)


def _round_products(graph: Graph) -> None:
    passes.decompose(graph, lambda node: node.op == "Gemm")
    passes.apply(graph, half_products)
