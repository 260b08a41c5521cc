"""Weights that the file holds in another form than the module."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnx2torch_bridge as bridge
from tests.recovery.checks import Net, assert_restored, exported, nameless, scrambled, trained

WIDTH = 8


def dense(outputs=WIDTH, **options):
    return nn.Linear(WIDTH, outputs, **options)


def learned(*shape):
    return nn.Parameter(torch.randn(*shape))


def attend(query, key, value):
    return (query @ key.transpose(-1, -2)).softmax(-1) @ value


def tied():
    net = Net(
        lambda m, x: m.head(m.table(x.argmax(-1)).tanh()),
        table=nn.Embedding(WIDTH, WIDTH),
        head=dense(bias=False),
    )
    net.head.weight = net.table.weight
    return net


def stepped(m, x):
    state = None
    for step in x.unbind(1):
        state = m.cell(step, state)
    return state[0]


def recurrent(layer):
    return Net(lambda m, x: m.rnn(x)[0], rnn=layer)


EXACT = {
    "square matrices, either way round": lambda: Net(
        lambda m, x: F.linear(torch.addmm(m.b, (x @ m.w).flatten(0, 1), m.v), m.u),
        **{name: learned(WIDTH, WIDTH) for name in "uvw"},
        b=learned(WIDTH),
    ),
    "a matrix on the left": lambda: Net(lambda m, x: m.w @ x, w=learned(5, 5)),
    "einsum": lambda: Net(
        lambda m, x: torch.einsum("btd,hde->bthe", x, m.w), w=learned(WIDTH, WIDTH, WIDTH)
    ),
    "tied": tied,
    "used twice": lambda: Net(lambda m, x: m.a(m.a(x).relu()), a=dense()),
    "defined in another order": lambda: Net(
        lambda m, x: m.a(m.b(x).relu() * m.c(x)), a=dense(), c=dense(), b=dense()
    ),
    "reshaped": lambda: Net(
        lambda m, x: x @ m.w.view(2, 4, WIDTH).permute(2, 1, 0).reshape(WIDTH, WIDTH),
        w=learned(WIDTH * WIDTH),
    ),
    "self-attention": lambda: Net(
        lambda m, x: m.a(x), a=nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True)
    ),
    "cross-attention": lambda: Net(
        lambda m, x: m.a(x, x.tanh(), x.sin())[0],
        a=nn.MultiheadAttention(WIDTH, 2, add_bias_kv=True, batch_first=True),
    ),
    "learned queries": lambda: Net(
        lambda m, x: attend(m.q(m.norm(m.latents)), m.k(x), x),
        latents=learned(3, WIDTH),
        norm=nn.LayerNorm(WIDTH),
        q=dense(),
        k=dense(),
    ),
    "learned queries in MultiheadAttention": lambda: Net(
        lambda m, x: m.a(m.latents.repeat(len(x), 1, 1), x, x)[0],
        latents=learned(1, 3, WIDTH),
        a=nn.MultiheadAttention(WIDTH, 2, batch_first=True),
    ),
    "an attention bias": lambda: Net(
        lambda m, x: F.scaled_dot_product_attention(*[x[:, None]] * 3, m.b), b=learned(5, 5)
    ),
    "norms": lambda: Net(
        lambda m, x: m.p(m.c(m.b(m.a(x)))),
        a=nn.GroupNorm(5, 5),
        b=nn.InstanceNorm1d(5, affine=True),
        c=nn.GroupNorm(1, 5),
        p=nn.PReLU(5),
    ),
    "single numbers": lambda: Net(
        lambda m, x: m.p((x * m.a + m.b).tanh() / m.c),
        **{name: learned(1) for name in "abc"},
        p=nn.PReLU(),
    ),
    "convolutions": lambda: Net(
        lambda m, x: m.b(m.a(x)),
        a=nn.Conv1d(5, 5, 2, padding=1, padding_mode="reflect"),
        b=nn.ConvTranspose1d(5, 5, 3, stride=2),
    ),
    "in place": lambda: Net(
        lambda m, x: m.a(x).mul_(m.s).add_(m.b), a=dense(), s=learned(WIDTH), b=learned(5, WIDTH)
    ),
    "LSTM": lambda: recurrent(nn.LSTM(WIDTH, WIDTH, 2, bidirectional=True, batch_first=True)),
    "GRU": lambda: recurrent(nn.GRU(WIDTH, WIDTH, 2, bidirectional=True)),
    "RNN": lambda: recurrent(nn.RNN(WIDTH, WIDTH, 2, bias=False)),
    "one step of an LSTM": lambda: Net(lambda m, x: m.rnn(x[:1])[0], rnn=nn.LSTM(WIDTH, 4)),
    "a learned state": lambda: Net(
        lambda m, x: m.rnn(x, m.h.expand(1, 5, 4).contiguous())[0],
        rnn=nn.GRU(WIDTH, 4),
        h=learned(1, 1, 4),
    ),
    "LSTMCell": lambda: Net(stepped, cell=nn.LSTMCell(WIDTH, 4)),
}
EXPORTERS = [
    pytest.param(False, id="script"),
    pytest.param(True, id="dynamo", marks=pytest.mark.exhaustive),
]


def sample():
    return torch.randn(2, 5, WIDTH)


@pytest.mark.parametrize("dynamo", EXPORTERS)
@pytest.mark.parametrize("case", EXACT)
def test_the_true_weights_come_back(case, dynamo):
    original, x = trained(EXACT[case]()), sample()
    # Folding would leave nothing of the layers that see only weights.
    options = {"optimize": False} if dynamo and "learned queries" in case else {}
    file = exported(original, (x,), dynamo=dynamo, **options)
    for source in (file, nameless(file)):
        module = scrambled(original)
        assert_restored(module, original, bridge.load_weights(module, source, x))


COMPUTED = {
    "a decoder of learned queries": lambda: Net(
        lambda m, x: m.decoder(m.queries.expand(2, 3, WIDTH), x),
        queries=learned(3, WIDTH),
        decoder=nn.TransformerDecoderLayer(WIDTH, 2, WIDTH, batch_first=True),
    ),
    "one plus": lambda: Net(lambda m, x: x * (1 + m.w), w=learned(WIDTH)),
    "exponential": lambda: Net(lambda m, x: x * -m.w.exp(), w=learned(WIDTH)),
    "a sum of two": lambda: Net(
        lambda m, x: x + (m.a + m.b), a=learned(WIDTH), b=learned(5, WIDTH)
    ),
    "weight norm": lambda: Net(
        lambda m, x: m.a(x), a=nn.utils.parametrizations.weight_norm(nn.Conv1d(5, 4, 3))
    ),
    "standardised": lambda: Net(
        lambda m, x: x @ F.batch_norm(m.w[None], None, None, m.gain, training=True)[0].T,
        w=learned(4, WIDTH),
        gain=learned(4),
    ),
    "a layer on a constant": lambda: Net(
        lambda m, x: x + m.a(torch.ones(5, WIDTH).triu()), a=dense()
    ),
    "an output without inputs": lambda: Net(
        lambda m, x: (m.a(x), m.w.exp()), a=dense(), w=learned(1)
    ),
}


@pytest.mark.parametrize("dynamo", EXPORTERS)
@pytest.mark.parametrize("case", COMPUTED)
def test_weights_that_were_folded_into_constants_give_the_same_function(case, dynamo):
    original, x = trained(COMPUTED[case]()), sample()
    module = scrambled(original)
    report = bridge.load_weights(module, exported(original, (x,), dynamo=dynamo), x)
    assert_restored(module, original, report, derived=("",))
    other = sample()
    torch.testing.assert_close(module(other), original(other), rtol=1e-4, atol=1e-5)


def merged_attention():
    return Net(lambda m, x: attend(*m.qkv(x).chunk(3, -1)), qkv=dense(3 * WIDTH))


def split_attention():
    def forward(m, x):
        key, value = m.key(x), m.value(x)
        return attend(m.query(x), key, value)

    return Net(forward, query=dense(), key=dense(), value=dense())


@pytest.mark.parametrize(
    "builders", [(merged_attention, split_attention)[::way] for way in (1, -1)]
)
def test_projections_are_merged_and_split(builders):
    original, module = (trained(build()) for build in builders)
    x = sample()
    report = bridge.load_weights(module, exported(original, (x,)), x)
    merged, split = (original, module) if hasattr(original, "qkv") else (module, original)
    for name in ("weight", "bias"):
        parts = [getattr(layer, name) for layer in (split.query, split.key, split.value)]
        assert torch.equal(getattr(merged.qkv, name), torch.cat(parts))
    assert sorted(report.filled) == sorted(module.state_dict())


def test_a_name_does_not_decide_the_layout():
    original = trained(nn.Sequential(dense()))
    layer = Net(
        lambda m, x: x @ m.weight + m.bias, weight=learned(WIDTH, WIDTH), bias=learned(WIDTH)
    )
    x = torch.randn(2, WIDTH)
    bridge.load_weights(nn.Sequential(layer), exported(original, (x,)), x)
    assert torch.equal(layer.weight, original[0].weight.T)


def test_names_decide_between_layers_with_one_input():
    original = trained(Net(lambda m, x: m.a(x) + m.b(x), a=dense(), b=dense()))
    module, x = Net(lambda m, x: m.b(x) + m.a(x), a=dense(), b=dense()), sample()
    file = exported(nn.Sequential(original), (x,))
    assert_restored(module, original, bridge.load_weights(module, file, x))


@pytest.mark.parametrize("dynamo", EXPORTERS)
def test_weights_that_were_merged_for_being_equal_are_all_filled(dynamo):
    layers = [nn.LayerNorm(WIDTH), dense(), nn.LayerNorm(WIDTH), dense()]
    layers[3].load_state_dict(layers[1].state_dict())
    original, x = nn.Sequential(*layers).eval(), sample()
    module = scrambled(original)
    report = bridge.load_weights(module, exported(original, (x,), dynamo=dynamo), x)
    torch.testing.assert_close(module.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert not report.left


def test_a_buffer_of_indices_comes_back():
    original, module = (Net(lambda m, x: m.a(x[..., m.order]), a=dense()) for _ in range(2))
    original.register_buffer("order", torch.randperm(WIDTH))
    module.register_buffer("order", torch.arange(WIDTH))
    report = bridge.load_weights(module, exported(original, (sample(),)), sample())
    assert_restored(module, original, report)
    assert "order" in report.filled


def positions():
    return Net(lambda m, x: x + m.table[: x.shape[1]], table=learned(9, WIDTH))


def test_a_table_is_filled_beyond_the_rows_that_args_reads():
    original, x = positions(), sample()
    file = exported(original, (x,), input_names=["x"], dynamic_axes={"x": {1: "length"}})
    module = positions()
    assert_restored(module, original, bridge.load_weights(module, file, x))


def test_a_table_that_the_exporter_cut_is_not_called_filled():
    original, module, x = positions(), positions(), sample()
    file = exported(Net(lambda m, x: x + m.table, table=nn.Parameter(original.table[:5])), (x,))
    rest = module.table[5:].clone()
    with pytest.warns(UserWarning, match="only some values of table"):
        report = bridge.load_weights(module, file, x)
    assert report.partial == {"table": "the file has only 40 of 72 values"}
    assert not report.filled
    assert torch.equal(module.table, torch.cat([original.table[:5], rest]))


def test_a_bias_that_the_exporter_repeated_for_each_sample():
    def biased():
        return Net(lambda m, x: (x + m.table[None] * 2).softmax(-1), table=learned(5, WIDTH))

    original, module, x = biased(), biased(), torch.randn(3, 5, WIDTH)
    repeated = nn.Parameter((original.table * 2).repeat(3, 1, 1))
    file = exported(Net(lambda m, x: (x + m.folded).softmax(-1), folded=repeated), (x,))
    bridge.load_weights(module, file, x)
    torch.testing.assert_close(module.table, original.table)
