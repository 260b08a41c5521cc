"""Small architectures to export at one size, and to run at others."""

import torch
from torch import nn
from torch.nn import functional as F


class Net(nn.Module):
    """Layers by name, and a function that calls them."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            if type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def conv(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.Tanh())


def classifier():
    def run(net, x):
        x = F.max_pool2d(net.stem(x), 3, 2, 1)
        x = F.adaptive_avg_pool2d(x + net.block(x), 1)
        return net.fc(x.view(x.size(0), -1))

    return Net(run, stem=conv(3, 4, 2), block=conv(4, 4), fc=nn.Linear(4, 5))


def pyramid():
    def run(net, x):
        fine = net.fine(x)
        coarse = net.coarse(fine)
        up = F.interpolate(net.top(coarse), size=fine.shape[2:], mode="nearest")
        pooled = F.interpolate(coarse.mean((2, 3), keepdim=True), size=fine.shape[2:])
        y = net.head(torch.cat([up + net.side(fine), pooled], 1))
        return F.interpolate(y, size=x.shape[2:], mode="bilinear")

    layers = {"top": conv(4, 4), "side": conv(4, 4), "head": conv(8, 2)}
    return Net(run, fine=conv(3, 4, 2), coarse=conv(4, 4, 2), **layers)


def merged_levels():
    def run(net, x):
        fine = net.fine(x)
        levels = [F.interpolate(level, size=fine.shape[2:]) for level in (fine, net.coarse(fine))]
        return torch.cat(levels, 1)

    return Net(run, fine=conv(3, 4, 2), coarse=conv(4, 4, 2))


def vision_transformer():
    def run(net, x):
        x = net.patches(x)
        batch, width, rows, columns = x.shape
        tokens = torch.cat([net.token.expand(batch, -1, -1), x.flatten(2).transpose(1, 2)], 1)
        tokens = net.encoder(tokens)
        image = tokens[:, 1:].transpose(1, 2).reshape(batch, width, rows, columns)
        return image + tokens[:, 0, :, None, None]

    encoder = nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True, norm_first=True)
    token = nn.Parameter(torch.randn(1, 1, 8))
    return Net(run, patches=nn.Conv2d(3, 8, 4, 4), token=token, encoder=encoder)


def detector_head(anchors=False):
    def run(net, x):
        fine = net.fine(x)
        levels = [level.view(x.shape[0], 10, -1) for level in (fine, net.coarse(fine))]
        boxes, scores = torch.cat(levels, 2).split((8, 2), 1)
        boxes = boxes.view(x.shape[0], 2, 4, boxes.shape[2]).softmax(2).sum(2) * boxes[:, :2]
        return torch.cat([boxes + net.anchors if anchors else boxes, scores.sigmoid()], 1)

    return Net(run, fine=conv(3, 10, 2), coarse=conv(10, 10, 2), anchors=torch.rand(1, 2, 80))


def grid_head():
    def run(net, x):
        y = net.head(x)
        batch, _, rows, columns = y.shape
        y = y.view(batch, 2, 5, rows, columns).permute(0, 1, 3, 4, 2).sigmoid()
        return y.reshape(batch, 2 * rows * columns, 5)

    return Net(run, head=conv(3, 10, 2))


def tagger():
    def run(net, x):
        y, _ = net.lstm(x)
        return net.out(y + y[:, -1:])

    lstm = nn.LSTM(5, 4, 2, batch_first=True, bidirectional=True)
    return Net(run, lstm=lstm, out=nn.Linear(8, 3))
