"""Names what a photograph shows, with an ImageNet classifier in ONNX.

Needs timm, for the names of the classes and for the default model.
"""

import argparse

import timm
import torch
from PIL import Image
from timm.data import ImageNetInfo, create_transform

import onnx2torch_bridge as bridge

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photograph")
parser.add_argument("--model", help="by default, ResNet-18 is exported to resnet18.onnx")
arguments = parser.parse_args()

image = create_transform(224)(Image.open(arguments.photograph).convert("RGB"))[None]
if arguments.model is None:
    arguments.model = "resnet18.onnx"
    net = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True)
    bridge.export(net, arguments.model, args=image, dynamic_axes={"x": {0: "batch"}})

model = bridge.convert(arguments.model)
with torch.no_grad():
    chances, classes = model(image).flatten().softmax(0).topk(3)
for chance, index in zip(chances, classes, strict=True):
    print(f"{ImageNetInfo().index_to_description(index)}: {chance:.1%}")
