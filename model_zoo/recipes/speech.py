"""Piper speaking, and Whisper's encoder listening to it."""

import json
from pathlib import Path

import numpy as np
import torch

from onnx2torch_bridge.validation.sessions import open_session

from ..oracle import Feeds, answers
from .hub import copy_from_hub, hub_checkpoint, hub_file

PIPER = "rhasspy/piper-voices"
PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PIPER_RATE = 22050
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


def whisper_encoder(model: Path) -> list[Feeds]:
    from scipy.signal import resample_poly
    from transformers import AutoFeatureExtractor, AutoModel

    speech = answers(open_session(hub_file(PIPER, PIPER_VOICE)), piper_inputs())["output"].ravel()
    whisper = hub_checkpoint("openai/whisper-tiny")
    extractor = AutoFeatureExtractor.from_pretrained(whisper)
    rate = extractor.sampling_rate
    features = extractor(resample_poly(speech, rate, PIPER_RATE), sampling_rate=rate)
    spectrogram = np.array(features["input_features"], np.float32)
    torch.onnx.export(
        AutoModel.from_pretrained(whisper).encoder.eval(),
        (torch.from_numpy(spectrogram),),
        model,
        input_names=["input_features"],
        output_names=["last_hidden_state"],
        opset_version=23,
        external_data=False,
        verbose=False,
    )
    return [{"input_features": spectrogram}]
