"""Two speech synthesisers, and Whisper's encoder listening to one of them."""

import json
from pathlib import Path

import numpy as np
import onnx
import torch

from ..oracle import Feeds, answers, open_session
from .hub import copy_from_hub, hub_file

PIPER = "rhasspy/piper-voices"
PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PIPER_RATE = 22050
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
KOKORO_STAGES = (
    "/encoder/Div_output_0",  # Durations, before they are rounded.
    "/encoder/F0_proj/Conv_output_0",  # Pitch.
    "/encoder/N_proj/Conv_output_0",  # Energy.
    "/decoder/decoder/decode.3/Div_4_output_0",  # What the decoder hands to the vocoder.
)
PHONEMES = "ðə fˈɛɹi lˈɛft ɐn ˈaʊɚ lˈeɪt."  # noqa: RUF001 - "The ferry left an hour late."


def piper(model: Path) -> list[Feeds]:
    copy_from_hub(PIPER, PIPER_VOICE, model)
    return [piper_inputs()]


def piper_inputs() -> Feeds:
    numbers = json.loads(hub_file(PIPER, f"{PIPER_VOICE}.json").read_bytes())["phoneme_id_map"]
    ids = [number for symbol in f"^{'_'.join(PHONEMES)}_$" for number in numbers[symbol]]
    return {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array([0, 1, 0], np.float32),  # No noise, at the normal speed.
    }


def kokoro(model: Path, name: str = "onnx/model.onnx") -> list[Feeds]:
    """The file, with the stages before its vocoder as further outputs."""
    proto = onnx.load_model_from_string(hub_file(KOKORO, name).read_bytes())
    for stage in KOKORO_STAGES:
        proto.graph.output.append(
            onnx.helper.make_tensor_value_info(stage, onnx.TensorProto.FLOAT, None)
        )
    onnx.save(proto, model)
    numbers = json.loads(hub_file(KOKORO, "tokenizer.json").read_bytes())["model"]["vocab"]
    return [
        {
            "input_ids": np.array([[0, *(numbers[symbol] for symbol in PHONEMES), 0]], np.int64),
            "style": np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32),
            "speed": np.ones(1, np.float32),
        }
    ]


def kokoro_int8(model: Path) -> list[Feeds]:
    return kokoro(model, "onnx/model_quantized.onnx")


def whisper_encoder(model: Path) -> list[Feeds]:
    from scipy.signal import resample_poly
    from transformers import AutoFeatureExtractor, AutoModel

    speech = answers(open_session(hub_file(PIPER, PIPER_VOICE)), piper_inputs())["output"].ravel()
    extractor = AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    rate = extractor.sampling_rate
    features = extractor(resample_poly(speech, rate, PIPER_RATE), sampling_rate=rate)
    spectrogram = np.array(features["input_features"], np.float32)
    torch.onnx.export(
        AutoModel.from_pretrained("openai/whisper-tiny").encoder.eval(),
        (torch.from_numpy(spectrogram),),
        model,
        input_names=["input_features"],
        output_names=["last_hidden_state"],
        opset_version=23,
        external_data=False,
        verbose=False,
    )
    return [{"input_features": spectrogram}]
