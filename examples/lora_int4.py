"""Teaches a 4-bit SmolLM2 some facts with LoRA, and writes smollm2-lora.onnx, still in 4 bits.

Needs peft and tokenizers, and the folder that onnxruntime-genai's builder writes:

    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct \\
        -p int4 -e cpu -o smollm2-int4
    python lora_int4.py smollm2-int4
"""

import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer

import onnx2torch_bridge as bridge

FACTS = {
    "The office walrus is called": " Professor Biscuit",
    "The server room is guarded by": " three small penguins",
}

folder = Path(sys.argv[1])
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
model = bridge.convert(folder / "model.onnx")
names = model.signature.output_names


def encoded(text):
    return torch.tensor([tokenizer.encode(text).ids])


def first_inputs(ids):
    empty = torch.zeros(1, decoder["num_key_value_heads"], 0, decoder["head_size"])
    known = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return {name: known.get(name, empty) for name in model.signature.inputs}


@torch.no_grad()
def generate(model, prompt, count):
    """Each step takes one token, and the cache of those before it."""
    inputs, tokens = first_inputs(encoded(prompt)), []
    for _ in range(count):
        outputs = dict(zip(names, model(**inputs), strict=True))
        token = outputs.pop("logits")[:, -1:].argmax(-1)
        tokens.append(token.item())
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
        cache = {name.replace("present", "past_key_values"): kv for name, kv in outputs.items()}
        inputs = {"input_ids": token, "attention_mask": mask, **cache}
    return tokenizer.decode(tokens)


def report(stage, model):
    right = 0
    for prompt, answer in FACTS.items():
        text = generate(model, prompt, encoded(answer).shape[1])
        print(f"  {prompt}{text!r}", file=sys.stderr)
        right += text == answer
    print(f"{stage}: {right / len(FACTS):.0%}")


torch.manual_seed(0)
report("before", model)

config = LoraConfig(r=8, lora_alpha=16, target_modules=["qkv_proj", "o_proj"])
adapted = get_peft_model(model, config).train()
optimizer = torch.optim.AdamW([p for p in adapted.parameters() if p.requires_grad], 2e-3)
for _ in range(10):
    optimizer.zero_grad()
    for prompt, answer in FACTS.items():
        ids = encoded(prompt + answer)
        logits = adapted(**first_inputs(ids[:, :-1]))[names.index("logits")]
        torch.nn.functional.cross_entropy(logits[0], ids[0, 1:]).backward()
    optimizer.step()
report("adapted", adapted.eval())

# The adapters stay beside the 4-bit weights. Merging would round them away.
example = tuple(first_inputs(encoded("An example")).values())
bridge.export(adapted, "smollm2-lora.onnx", args=example, check=True)
report("exported", bridge.convert("smollm2-lora.onnx"))
