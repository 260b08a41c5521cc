"""load_weights(): fills a module from a file, and proves the result or undoes it."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..conversion import convert
from ..errors import RUN_FAILURES, InputError, brief
from ..module.converted import ConvertedModule
from ..reading.sources import Source
from ..reading.value_types import TensorType
from ..validation.reference import read_flat
from .accounting import doubts, outcome
from .divergence import first_difference
from .errors import RecoveryError
from .examples import Example
from .expressions import Weight, weights_of
from .filling import Filling
from .proof import Pair, Proof, outputs_in
from .recording import Recording
from .report import RecoveryReport, listed
from .snapshot import Snapshot, keeping_random_state

_UNCHANGED = "The module is as it was."


def load_weights(
    module: nn.Module, source: Source, args: Any, *, strict: bool = True
) -> RecoveryReport:
    """Fills a module's parameters and buffers from an ONNX file of the same architecture.

    Raises a RecoveryError, and changes nothing, unless the module then gives the file's outputs.

    Args:
        module: Is changed in place. Only the values of its tensors change.
        source: As for `convert`.
        args: The module's inputs: a tensor, a tuple, or a dict of keywords. The statistics of a
            BatchNorm that was folded away are measured on them, so prefer a batch of real data.
        strict: Whether to raise if the outputs match, but a parameter that may bear on them for
            other inputs was not filled. Otherwise that is a warning.
    """
    weights = _weights(module)
    example = Example.of(args)
    with keeping_random_state(weights), torch.inference_mode(False), _plain_attention():
        proof = Proof(module, _converted(source, module, example), read_flat(source))
        snapshot = Snapshot(module, weights)
        try:
            report, cautions = _recover(proof, weights, example, snapshot)
            if cautions and strict:
                way_out = "Give args that make use of them, or accept this with strict=False."
                raise RecoveryError(" ".join([*cautions, way_out, _UNCHANGED]))
            if report.partial:
                cautions.append(
                    f"The file has only some values of {listed(report.partial)}. The rest are as "
                    "they were, so inputs that the file does not take may give wrong results."
                )
            for caution in cautions:
                warnings.warn(caution, stacklevel=2)
        except BaseException:
            snapshot.restore_values(weights)
            raise
        finally:
            snapshot.restore_attributes()
    return report


def _weights(module: nn.Module) -> list[Weight]:
    if not isinstance(module, nn.Module):
        raise InputError(f"load_weights fills a torch.nn.Module, not a {type(module).__name__}.")
    # A hook may rename or copy the entries of the state_dict, so the tensors are taken directly.
    saved = module.state_dict(keep_vars=True).values()
    persistent = set(map(id, saved))
    buffers = module.named_buffers(remove_duplicate=False)
    tensors: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    tensors |= {name: buffer for name, buffer in buffers if id(buffer) in persistent}
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise InputError(f"{name!r} has no shape yet. Run the module once first.")
        if tensor.is_meta:
            raise InputError(f"{name!r} is on the meta device. Build the module on a real one.")
    return weights_of(tensors)


def _converted(source: Source, module: nn.Module, example: Example) -> ConvertedModule:
    """With a free batch size, if `args` has another than the file."""
    converted = convert(source, device="cpu")
    signature = converted.signature
    for kind, feed in zip(signature.inputs.values(), example.feeds(module, signature), strict=True):
        shape = kind.shape if isinstance(kind, TensorType) else None
        if (
            shape
            and isinstance(shape[0], int)
            and len(shape) == feed.ndim
            and shape[0] != len(feed)
        ):
            return convert(source, device="cpu", dynamic_batch=True)
    return converted


@contextmanager
def _plain_attention() -> Iterator[None]:
    """The fast path of torch's transformer layers is one call, and zeroes padded positions."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _recover(
    proof: Proof, weights: Sequence[Weight], given: Example, snapshot: Snapshot
) -> tuple[RecoveryReport, list[str]]:
    module, example = proof.module, given.varied() or given
    file = Recording(proof.converted, example.feeds(module, proof.converted.signature))
    filling = Filling(weights, file, reach=10 * proof.tolerance.atol)
    outputs = _fill(filling, module.eval(), example)
    dependencies = [filling.depends_on([output]) | filling.steering for output in outputs]
    guessed = sum(weight.bit for weight in {each for guess in filling.guesses for each in guess})

    def afresh() -> None:
        snapshot.restore_attributes()
        module.eval()

    def prove(inputs: Example) -> tuple[list[Pair], str]:
        afresh()
        pairs, criterion = proof.pairs(inputs, lambda at: (dependencies[at] & guessed).bit_count())
        for pair in pairs:
            if not pair.check.matches:
                raise _mismatch(pair, criterion, filling, dependencies[pair.place], module)
        return pairs, criterion

    pairs, criterion = prove(example)
    influence = 0
    for pair in pairs:
        influence |= dependencies[pair.place]
    snapshot.restore_values(weight for weight in weights if not weight.bit & influence)
    if example is not given or any(w.version and not w.bit & influence for w in weights):
        prove(example)
        pairs, criterion = prove(given)

    def run() -> list[Tensor]:
        afresh()
        results = proof.outputs(example)
        return [results[pair.place][1] for pair in pairs]

    usual = run() if guessed else []
    cautions = list(doubts(filling, influence, lambda: not all(map(torch.equal, run(), usual))))
    return _report(filling, influence, pairs, criterion, given), cautions


def _fill(filling: Filling, module: nn.Module, example: Example) -> list[Tensor]:
    try:
        result = filling.fill(module, *example.copied())
    except RUN_FAILURES as error:
        where = f" in {filling.layer!r}" if filling.layer else ""
        raise RecoveryError(f"The module fails on args{where}: {brief(error)}") from error
    outputs = [output for _, output in outputs_in(result)]
    filling.fill_outputs(outputs)
    return outputs


def _mismatch(
    pair: Pair, criterion: str, filling: Filling, influence: int, module: nn.Module
) -> RecoveryError:
    lacking = {use.layer for use in filling.matcher.lacking()}
    check, layer = pair.check, first_difference(filling.sightings, influence, lacking)
    size = f", by up to {check.largest_error:.3g}" if check.largest_error != float("inf") else ""
    kind = type(module.get_submodule(layer)).__name__
    sentences = [
        f"The module does not give the file's output {check.output!r}: {check.problem}{size} "
        f"({criterion}).",
        f"The first layer that differs is {layer!r} ({kind})."
        if layer
        else f"The first difference is in {kind}'s own forward.",
    ]
    unfilled = [
        f"{weight.names[0]} {list(weight.tensor.shape)}"
        for weight in filling.weights
        if weight.is_parameter and weight.bit & influence and not weight.version
    ]
    if unfilled:
        sentences.append(f"Nothing in the file fits {listed(unfilled)}.")
    error = RecoveryError(" ".join([*sentences, _UNCHANGED]))
    error.layer = layer
    return error


def _report(
    filling: Filling, influence: int, pairs: Sequence[Pair], criterion: str, given: Example
) -> RecoveryReport:
    groups: dict[str, dict[str, str]] = {"filled": {}, "derived": {}, "partial": {}, "left": {}}
    for weight in filling.weights:
        group, remark = outcome(weight, filling, influence)
        groups[group] |= dict.fromkeys(weight.names, remark)
    owners = {name.rpartition(".")[0] for name in groups["derived"]}
    norms = tuple(path for path in filling.folded_norms if path in owners)
    trainable = {} if given.is_made_up else filling.folded_norms
    return RecoveryReport(
        **groups,
        folded_norms=norms,
        keep_in_eval=tuple(path for path in norms if not trainable.get(path)),
        errors={pair.check.output: pair.check.largest_error or 0.0 for pair in pairs},
        criterion=criterion,
    )
