"""Teaches MiniLM some office slang with LoRA, and writes minilm-lora.onnx.

Needs peft and tokenizers.
"""

import torch
from huggingface_hub import hf_hub_download
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer

import onnx2torch_bridge as bridge

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MEANINGS = {
    "feed the walrus": "refill the printer",
    "wake the dragon": "restart the server",
    "water the cactus": "pay the invoices",
    "paint the moon": "write the report",
    "count the penguins": "book the meeting room",
    "polish the anchor": "order more coffee",
}

tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.enable_padding()
encoded = tokenizer.encode_batch([*MEANINGS, *MEANINGS.values()])
ids = torch.tensor([text.ids for text in encoded])
mask = torch.tensor([text.attention_mask for text in encoded])
right = torch.arange(len(MEANINGS))


def similarities(model):
    """Of each phrase to each meaning."""
    tokens = model(input_ids=ids, attention_mask=mask, token_type_ids=torch.zeros_like(ids))
    phrases, meanings = torch.nn.functional.normalize((tokens * mask[..., None]).sum(1)).chunk(2)
    return phrases @ meanings.T


def report(stage, model):
    print(f"{stage}: {(similarities(model).argmax(1) == right).float().mean():.1%}")


torch.manual_seed(0)
model = bridge.convert(f"hf://{REPOSITORY}/onnx/model.onnx")
report("before", model)

adapted = get_peft_model(model, LoraConfig(r=8, target_modules=["query", "value"])).train()
optimizer = torch.optim.AdamW([p for p in adapted.parameters() if p.requires_grad], 3e-3)
for _ in range(12):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(20 * similarities(adapted), right).backward()
    optimizer.step()
report("adapted", adapted.eval())

bridge.export(adapted.merge_and_unload(), "minilm-lora.onnx", check=True)
report("exported", bridge.convert("minilm-lora.onnx"))
