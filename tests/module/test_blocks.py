"""The file's scopes are modules of their own."""

import copy
import pickle
import random

import pytest
import torch
from onnx.helper import make_graph, make_node, make_tensor_value_info
from torch import nn

import onnx2torch_bridge as bridge
from tests.helpers import assert_matches_onnxruntime, floats, make_model


def block(name, x, y):
    return [
        make_node("MatMul", [x, f"{name}.fc.weight"], [f"{y}_fc"], f"/{name}/fc/MatMul"),
        make_node("Add", [f"{y}_fc", x], [f"{y}_sum"], f"/{name}/Add"),
        make_node("Tanh", [f"{y}_sum"], [y], f"/{name}/Tanh"),
    ]


WEIGHTS = {"a.fc.weight": floats(3, 3), "b.fc.weight": floats(3, 3, seed=1)}


def by_hand(name, x):
    return torch.tanh(x @ torch.tensor(WEIGHTS[f"{name}.fc.weight"]) + x)


@pytest.fixture
def model():
    """Runs a, b, then a again, and adds its input."""
    nodes = [*block("a", "x", "h1"), *block("b", "h1", "h2"), *block("a", "h2", "h3")]
    nodes.append(make_node("Add", ["h3", "h1"], ["y"]))
    return bridge.convert(make_model(nodes, {"x": floats(2, 3)}, ["y"], WEIGHTS))


X = torch.tensor(floats(2, 3, seed=2))
H1 = by_hand("a", X)
H2 = by_hand("b", H1)
H3 = by_hand("a", H2)


def test_a_hook_sees_each_call_of_the_original_block(model):
    seen, plain = [], model(X)
    model.a.register_forward_hook(lambda _, inputs, output: seen.append((*inputs, output)))
    assert torch.equal(model(X), plain)
    torch.testing.assert_close(seen, [(X, H1), (H2, H3)])


def test_hooks_replace_outputs_and_inputs_for_that_block_alone(model):
    with model.b.register_forward_hook(lambda _, inputs, output: output * 2):
        torch.testing.assert_close(model(X), by_hand("a", H2 * 2) + H1)
    with model.b.register_forward_pre_hook(lambda _, inputs: -inputs[0]):
        torch.testing.assert_close(model(X), by_hand("a", by_hand("b", -H1)) + H1)
    torch.testing.assert_close(model(X), H3 + H1)
    assert bridge.export(model).graph.node, "no trace of the hooks is left"


def test_a_backward_hook(model):
    seen, h2 = [], H2.clone().requires_grad_()
    model.b.register_full_backward_hook(lambda _, inputs, outputs: seen.extend(outputs))
    model(X).sum().backward()
    torch.testing.assert_close(seen, list(torch.autograd.grad(by_hand("a", h2).sum(), h2)))


def double_output(module, inputs, output):
    return output * 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_have_hooks_of_their_own(model, clone):
    other = clone(model)
    other.b.register_forward_hook(double_output)
    torch.testing.assert_close(model(X), H3 + H1)
    torch.testing.assert_close(clone(other)(X), by_hand("a", H2 * 2) + H1)


def test_export_keeps_what_a_hook_does(model):
    model.b.register_forward_hook(double_output)
    exported = bridge.convert(bridge.export(model, args=X))
    torch.testing.assert_close(exported(X), by_hand("a", H2 * 2) + H1)


def test_a_block_inside_a_branch():
    branches = {
        f"{side}_branch": make_graph(
            block(name, "x", name), side, [], [make_tensor_value_info(name, 1, None)]
        )
        for side, name in (("then", "a"), ("else", "b"))
    }
    node = make_node("If", ["flag"], ["y"], **branches)
    inputs = {"flag": floats() > 0, "x": floats(2, 3)}
    model = bridge.convert(make_model([node], inputs, ["y"], WEIGHTS))
    model.if_.then_branch.a.register_forward_hook(double_output)
    torch.testing.assert_close(model(torch.tensor(True), X), H1 * 2)


def test_a_block_runs_alone_and_can_be_replaced(model):
    torch.testing.assert_close(model.b(H1), H2)
    model.b = nn.Identity()
    expected = by_hand("a", H1) + H1
    for each in (model, bridge.optimize(model), bridge.convert(bridge.export(model))):
        torch.testing.assert_close(each(X), expected)


def test_optimize_runs_a_block_s_hook(model):
    model.b.register_forward_hook(double_output)
    fast = bridge.optimize(model)
    for _ in range(3):
        torch.testing.assert_close(fast(X), by_hand("a", H2 * 2) + H1)


def test_a_block_s_graph_can_be_edited(model):
    graph = model.b.graph
    output = graph.output_node()
    with graph.inserting_before(output):
        output.args = (graph.call_function(torch.mul, (output.args[0], 2)),)
    model.b.graph = graph
    torch.testing.assert_close(copy.deepcopy(model)(X), by_hand("a", H2 * 2) + H1)


def test_a_failure_inside_a_block_names_the_node(model):
    model.b.fc = nn.Linear(3, 5)
    with pytest.raises(bridge.BridgeError, match="'/b/Add'"):
        model(X)


def converted(text, outputs=("y",)):
    """From lines such as "h /a/Add x x", checked against onnxruntime. Dotted names are weights."""
    lines = [line.split() for line in text.split(";")]
    nodes = [make_node(name.split("/")[-1], given, [made], name) for made, name, *given in lines]
    for index, node in enumerate(nodes):
        node.name += f"_{index}"
    names = sorted({name for node in nodes for name in node.input if "." in name})
    weights = {name: floats(3, 3, seed=seed) for seed, name in enumerate(names)}
    proto = make_model(nodes, {"x": X.numpy()}, outputs, weights, dynamic=True)
    assert_matches_onnxruntime(proto, {"x": X.numpy()})
    return bridge.convert(proto)


def calls(model, block):
    seen = []
    with block.register_forward_hook(lambda _, inputs, output: seen.append(len(inputs))):
        model(X)
    return seen


def test_interleaved_blocks_are_each_called_once():
    model = converted(
        "a /head/Neg x; b /neck/Abs x; c /head/Add a x; d /neck/Mul b x; e /head/Mul c d; y /Neg e"
    )
    assert (calls(model, model.head), calls(model, model.neck)) == ([2], [1])


def test_a_path_that_leaves_a_scope_and_comes_back_belongs_to_the_parent():
    model = converted("a /box/fc/MatMul x box.fc.weight; b /Neg a; c /box/Add a b; y /box/Mul c x")
    assert type(model.box.fc) is nn.Linear
    assert calls(model, model.box) == []


def test_a_module_with_weights_that_ran_twice_is_one_module():
    model = converted(
        "a /cell/fc/MatMul x cell.fc.weight; b /cell/act/Neg a; c /cell/Add b x;"
        "d /cell/fc_1/MatMul c cell.fc.weight; e /cell/act_1/Neg d; y /cell_1/Add e c"
    )
    assert [name for name, _ in model.named_modules()] == ["", "cell", *CELL]
    assert calls(model, model.cell) == [1, 1]


CELL = ["cell.fc", "cell.act", "cell.add"]


def test_a_module_that_ran_differently_the_second_time_keeps_its_weights():
    model = converted(
        "a /cell/fc/MatMul x cell.fc.weight; b /cell/Add a x;"
        "c /cell/fc_1/MatMul b cell.fc.weight; y /cell_1/Add c c"
    )
    assert list(model.state_dict()) == ["cell.fc.weight"]


def test_a_module_without_weights_is_one_for_each_use():
    model = converted("a /act/Neg x; b /Add a x; y /act_1/Neg b")
    assert (calls(model, model.act), calls(model, model.act_1)) == ([1], [1])


def test_a_block_reads_the_sizes_that_an_exporter_shared():
    model = converted("s /a/Shape x; n /a/Neg x; p /a/Reshape n s; m /b/Add x p; y /b/Reshape m s")
    torch.testing.assert_close(model.a(X), -X)
    assert calls(model, model.b) == [2]


def test_a_block_makes_the_mask_that_an_exporter_shared():
    model = converted(
        "h /Abs x; m /layers.0/Neg x; a /layers.0/Add h m;"
        "b /layers.0/fc/MatMul a layers.0.fc.weight;"
        "c /layers.1/Add b m; y /layers.1/fc/MatMul c layers.1.fc.weight"
    )
    assert type(model.layers) is nn.ModuleList
    assert model.layers[0].code == model.layers[1].code
    assert type(model.layers[0]) is type(model.layers[1])


def test_children_that_chain_are_a_sequential_with_the_original_s_indices():
    model = converted("a /net/net.0/MatMul x net.0.weight; y /net/net.2/Neg a")
    assert [type(layer).__name__ for layer in model.net] == ["Linear", "Identity", "Neg"]
    assert type(model.net) is nn.Sequential


def test_weights_names_alone_make_blocks():
    model = converted("a MatMul x mlp.up.weight; b Neg a; c MatMul b mlp.down.weight; y Add c x")
    assert [name for name, _ in model.mlp.named_children()] == ["up", "neg", "down"]


def test_weights_names_restore_a_module_that_was_never_called():
    model = converted("a /unit/fc/MatMul x outer.unit.fc.weight; y /unit/Add a x")
    assert calls(model, model.outer.unit) == [1]


@pytest.mark.parametrize("seed", range(4))
def test_any_scopes_give_the_same_answers(seed):
    rng = random.Random(seed)
    folders = [
        "",
        "/",
        "/a/",
        "/a/",
        "/a_1/",
        "/a/b/",
        "/a/b_1/",
        "/a/a.0/",
        "/c.1/graph/",
        "/c.0/",
    ]
    for _ in range(40):
        values, lines = ["x"], []
        for index in range(rng.randint(2, 12)):
            a, b = rng.choice(values[-3:]), rng.choice(values)
            weight = rng.choice(["a.weight", "a.b.weight", "c.0.w", "d.weight"])
            name = rng.choice(folders)
            if rng.random() < 0.2:
                lines += [f"s{index} {rng.choice(folders)}Shape {b}"]
                lines += [f"v{index} {name}Reshape {a} s{index}"]
            else:
                step = rng.choice([f"Neg {a}", f"Tanh {a}", f"Add {a} {b}", f"MatMul {a} {weight}"])
                lines.append(f"v{index} {name}{step}")
            values.append(f"v{index}")
        model = converted(";".join(lines), outputs=sorted({values[-1], rng.choice(values[1:])}))
        for other in (pickle.loads(pickle.dumps(model)), torch.fx.symbolic_trace(model)):
            torch.testing.assert_close(other(X), model(X))


def test_class_names_from_a_file_stay_text():
    node = make_node("Add", ["x", "x"], ["y"])
    node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'a', 'add']")
    node.metadata_props.add(
        key="pkg.torch.onnx.class_hierarchy", value="['M', 'B(); raise SystemExit #', 'aten.add']"
    )
    model = bridge.convert(make_model([node], {"x": X.numpy()}, ["y"]))
    assert type(model.a).__name__ == "B_raise_SystemExit"


def test_replicas_leave_the_model_whole(model):
    replica = model._replicate_for_data_parallel()
    replica._modules["a"] = None
    torch.testing.assert_close(model(X), H3 + H1)
