"""Trains a digit classifier, exports it, converts it, retrains it, and transfers it.

Needs scikit-learn, for its 1,797 handwritten digits. Writes three models to the current folder.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

import onnx2torch_bridge as bridge


def digits(first):
    """A training set and a test set of five digits, from `first` on, labelled 0 to 4."""
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    chosen = (labels >= first) & (labels < first + 5)
    images, labels = pixels[chosen].float().reshape(-1, 1, 8, 8) / 16, labels[chosen] - first
    return [(images[rows], labels[rows]) for rows in torch.randperm(len(labels)).split(650)]


def train(model, data, epochs, rate=3e-3):
    images, labels = data
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    model.train()
    for _ in range(epochs):
        for rows in torch.randperm(len(labels)).split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
    model.eval()


def report(stage, model, data):
    images, labels = data
    print(f"{stage}: {(model(images).argmax(1) == labels).float().mean():.1%}")


torch.manual_seed(0)
low_training, low_test = digits(0)
net = nn.Sequential()
net.body = nn.Sequential(
    *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()),
    *(nn.MaxPool2d(2), nn.Flatten()),
)
net.head = nn.Linear(256, 5)
train(net, low_training, epochs=1)
report("trained", net, low_test)
names = {"input_names": ["image"], "output_names": ["scores"]}
bridge.export(net, "digits.onnx", args=low_test[0], dynamic_axes={"image": {0: "batch"}}, **names)

# From here on, the file is all that is needed.
model = bridge.convert("digits.onnx")
report("converted", model, low_test)
train(model, low_training, epochs=8)
report("retrained", model, low_test)
bridge.export(model, "digits-retrained.onnx", check=True)

# The features stay as they are, and a new head learns the digits 5 to 9.
high_training, high_test = digits(5)
model.requires_grad_(False)
model.head = nn.Linear(256, 5)
train(model, high_training, epochs=15, rate=1e-2)
bridge.export(model, "digits-5-to-9.onnx", check=True)
report("transferred", bridge.convert("digits-5-to-9.onnx"), high_test)
