"""What the tests of load_weights share."""

import copy
import io
import warnings

import onnx
import torch


def scrambled(model):
    """A copy in which no learned value is left."""
    other = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in other.parameters():
            parameter.normal_(0, 0.1)
        for name, buffer in other.named_buffers():
            if "running_" in name:
                buffer.uniform_(0.5, 2)
    return other


def trained(model):
    """With no two weights equal."""
    with torch.no_grad():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.is_floating_point():
                tensor += 0.1 * (torch.rand_like if "var" in name else torch.randn_like)(tensor)
    return model.eval()


def exported(model, args, *, dynamo=False, **options):
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            return torch.onnx.export(model, args, verbose=False, **options).model_proto
        file = io.BytesIO()
        torch.onnx.export(model, args, file, dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def nameless(proto):
    """As some tools leave a file: with numbers for names, and no metadata."""
    proto = copy.deepcopy(proto)
    graph, names = proto.graph, {"": ""}

    def renamed(name):
        return names.setdefault(name, f"t{len(names)}")

    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = renamed(value.name)
        del value.metadata_props[:]
    for node in graph.node:
        node.name = ""
        node.input[:], node.output[:] = map(renamed, [*node.input]), map(renamed, [*node.output])
        del node.metadata_props[:]
    return proto


def assert_restored(module, original, report, *, derived=(), left=()):
    """Every parameter is the original's, but for those with one of the given parts in the name."""
    state, truth = module.state_dict(), original.state_dict()
    groups = (report.filled, report.derived, report.partial, report.left)
    assert sorted(name for group in groups for name in group) == sorted(truth)
    assert not [name for name in report.filled if not torch.equal(state[name], truth[name])]
    folded = tuple(f"{layer}." for layer in report.folded_norms)
    unexpected = {
        name: report.derived.get(name) or report.partial.get(name) or report.left[name]
        for name, _ in original.named_parameters()
        if name not in report.filled
        and not any(part in name for part in (derived if name in report.derived else left))
        and not (folded and "BatchNorm" in report.derived.get(name, ""))
    }
    assert not unexpected


class Net(torch.nn.Module):
    def __init__(self, compute, **members):
        super().__init__()
        self.compute = compute
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.compute(self, *inputs)
