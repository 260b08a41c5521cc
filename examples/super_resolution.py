"""Enlarges a photograph three times, and writes enlarged.png.

Needs pillow, and the ONNX model zoo's super-resolution-10.onnx.
"""

import argparse

import numpy as np
import torch
from PIL import Image

import onnx2torch_bridge as bridge

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a path, or hf://org/repo/file.onnx")
parser.add_argument("photograph", help="it is first resized to the model's 224 x 224 pixels")
arguments = parser.parse_args()

model = bridge.convert(arguments.model)
small = Image.open(arguments.photograph).convert("YCbCr").resize((224, 224))
brightness, *colours = small.split()

# The model sharpens the brightness. The eye takes little detail from the colours.
with torch.no_grad():
    sharp = model(torch.tensor(np.array(brightness))[None, None] / 255)
brightness = Image.fromarray((sharp[0, 0] * 255).round().clamp(0, 255).byte().numpy())
colours = [channel.resize(brightness.size) for channel in colours]
Image.merge("YCbCr", [brightness, *colours]).convert("RGB").save("enlarged.png")
