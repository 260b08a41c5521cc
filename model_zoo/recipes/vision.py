"""A quantised classifier and two detectors."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from onnx2torch_bridge.validation.saturation import saturates_here

from ..oracle import Feeds


def resnet18_qdq(model: Path) -> list[Feeds]:
    return _quantised_resnet18(model, "QDQ")


def resnet18_qoperator(model: Path) -> list[Feeds]:
    return _quantised_resnet18(model, "QOperator")


def _quantised_resnet18(model: Path, form: str) -> list[Feeds]:
    import timm
    from onnxruntime import quantization

    network = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    mean, deviation = (
        np.array(network.pretrained_cfg[k], np.float32)[:, None, None] for k in ("mean", "std")
    )
    images = (photographs(224, 224) - mean) / deviation

    class Calibration:
        batches = iter([{"image": images[..., ::-1].copy()}])

        def get_next(self) -> Feeds | None:
            return next(self.batches, None)

    with tempfile.TemporaryDirectory() as scratch:
        plain = Path(scratch, "float.onnx")
        export_traced(network, images, plain, ["logits"], {"image": {0: "batch"}})
        quantization.quantize_static(
            plain,
            model,
            Calibration(),
            quant_format=quantization.QuantFormat[form],
            per_channel=True,
            # Seven-bit weights, where onnxruntime's own answers would else be wrong.
            reduce_range=form == "QOperator" and saturates_here(),
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )
    return [{"image": images}]


def mask_rcnn(model: Path) -> list[Feeds]:
    from torchvision.models.detection import maskrcnn_resnet50_fpn

    torch.manual_seed(0)
    network = maskrcnn_resnet50_fpn(
        weights_backbone=None,
        num_classes=5,
        min_size=224,
        max_size=320,
        rpn_post_nms_top_n_test=50,
        box_detections_per_img=10,
    )
    return _export_detector(network, model, ["boxes", "labels", "scores", "masks"])


def ssdlite(model: Path) -> list[Feeds]:
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    torch.manual_seed(0)
    network = ssdlite320_mobilenet_v3_large(
        weights_backbone=None, num_classes=5, detections_per_img=20
    )
    return _export_detector(network, model, ["boxes", "scores", "labels"])


def _export_detector(network: Any, model: Path, outputs: list[str]) -> list[Feeds]:
    """Untrained, a detector's signal dies out or explodes, and its scores tie. Giving BatchNorm
    the statistics of real pictures keeps the signal, so the detections depend on the picture."""
    images = photographs(224, 320)
    network.eval()
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train()
            layer.momentum = 1.0
            # With a gain of one, a deep untrained network amplifies rounding at every layer.
            torch.nn.init.uniform_(layer.weight, 0.3, 0.7)
            torch.nn.init.uniform_(layer.bias, 0.2, 0.8)
    with torch.no_grad():
        network(torch.from_numpy(np.concatenate([images, images[..., ::-1]])))
    export_traced(
        network.eval(), images[:1], model, outputs, {name: {0: "found"} for name in outputs}
    )
    return [{"image": image[None]} for image in images]


def export_traced(
    network: Any, images: NDArray[Any], model: Path, outputs: list[str], axes: dict[str, Any]
) -> None:
    # The tracing exporter made the detectors that people download, Loop nodes and all.
    torch.onnx.export(
        network,
        (torch.from_numpy(images),),
        model,
        input_names=["image"],
        output_names=outputs,
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )


def photographs(height: int, width: int) -> NDArray[np.float32]:
    """scikit-learn's two sample photographs, as NCHW in [0, 1]."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    pixels = [Image.fromarray(each).resize((width, height)) for each in load_sample_images().images]
    return np.ascontiguousarray(np.array(pixels).transpose(0, 3, 1, 2) / 255, np.float32)
