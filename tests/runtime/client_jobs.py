"""Each client's job, written as for onnxruntime: `client_jobs.py JOB FOLDER RESULT`.

FOLDER holds the job's files. RESULT gets its answer, and the package that gave it.
"""

import os
import pickle
import sys
from pathlib import Path

import numpy as np

TEXTS = ["A cat sat on the mat.", "Stocks fell sharply after the bank raised its rates.", "Hi"]


def magika(folder):
    from magika import Magika

    files = [__file__, *sorted(folder.iterdir())]
    found = Magika().identify_paths([Path(file) for file in files])
    assert found[0].output.label == "python"
    return [np.array([str(each.output.label) for each in found]), [each.score for each in found]]


def piper(folder):
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(folder / "voice.onnx")
    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    chunks = voice.synthesize(" ".join(TEXTS[:2]), without_noise)
    return [chunk.audio_float_array for chunk in chunks]


def silero_vad(folder):
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    audio = torch.from_numpy(np.load(folder / "speech.npy"))
    model = load_silero_vad(onnx=True)
    spans = get_speech_timestamps(audio, model)
    assert len(spans) >= 2
    return [
        np.array([[span["start"], span["end"]] for span in spans]),
        model.audio_forward(audio, 16000).numpy(),
        model.audio_forward(audio[::2], 8000).numpy(),
    ]


def fastembed(folder):
    from fastembed import TextEmbedding

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = TextEmbedding(name, cache_dir=str(folder), specific_model_path=str(folder))
    in_workers = model.embed(TEXTS * 2, batch_size=2, parallel=2)
    return [np.stack(list(model.embed(TEXTS))), np.stack(list(in_workers))]


def optimum_features(folder):
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    model = ORTModelForFeatureExtraction.from_pretrained(folder)
    tokens = AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    results = []
    for model.use_io_binding in (False, True):
        results.append(model(**tokens).last_hidden_state.numpy())
    return results


def _generated(model_class, folder, prompt):
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(folder)(prompt, return_tensors="pt")
    results = []
    for use_io_binding in (False, True):
        model = model_class.from_pretrained(folder, use_io_binding=use_io_binding)
        for beams in (1, 2):
            made = model.generate(**tokens, max_new_tokens=12, num_beams=beams, do_sample=False)
            results.append(made.numpy())
    return results


def optimum_generate(folder):
    from optimum.onnxruntime import ORTModelForCausalLM

    return _generated(ORTModelForCausalLM, folder, "The capital of France is")


def optimum_translate(folder):
    from optimum.onnxruntime import ORTModelForSeq2SeqLM

    return _generated(ORTModelForSeq2SeqLM, folder, f"translate English to German: {TEXTS[0]}")


def rapidocr(folder):
    from PIL import Image, ImageDraw
    from rapidocr_onnxruntime import RapidOCR

    page = Image.new("RGB", (640, 160), "white")
    ImageDraw.Draw(page).text((20, 20), f"{TEXTS[0]}\nRoom 42", "black", font_size=40, spacing=20)
    boxes, lines, scores = zip(*RapidOCR()(np.array(page))[0], strict=True)
    assert len(lines) == 2
    return [np.array(boxes, int), lines, scores]


def insightface(folder):
    from insightface.model_zoo import get_model

    model = get_model(str(folder / "model.onnx"))
    model.prepare(ctx_id=-1)
    copy = pickle.loads(pickle.dumps(model))
    face = np.random.default_rng(0).integers(0, 256, (112, 112, 3), np.uint8)
    return [model.get_feat(face), copy.get_feat([face, face[::-1]])]


def rembg(folder):
    os.environ["U2NET_HOME"] = str(folder)
    from rembg import new_session, remove

    session = new_session("u2net_custom", model_path=str(folder / "model.onnx"))
    picture = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    return [remove(picture, session=session, only_mask=True) / 255]


if __name__ == "__main__":
    import onnxruntime

    job, folder, result = sys.argv[1:]
    answer = [np.asarray(each) for each in globals()[job](Path(folder))]
    Path(result).write_bytes(pickle.dumps((onnxruntime.__name__, answer)))
