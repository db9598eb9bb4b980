"""Writes reference.json: greedy float32 answers from transformers. Run scripts/record-reference.

Nothing here uses the product, and no test imports this file, so the tests need no torch.
"""

import json
import re
import tempfile
from pathlib import Path

import torch
import transformers

from tests.support.tiny_models import VARIANTS, write_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

LOGBOOK = " ".join(
    f"On day {day} the ship sailed {day * 7 % 23 + 10} miles to the {heading}."
    for day, heading in enumerate(["north", "east", "south", "west"] * 5, 1)
)


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]


CASES = {
    "completion": {"prompt": "The three primary colours are", "max_tokens": 20},
    "non-ascii": {"prompt": "你好，世界 🌍 café\n你好，世界 🌍 café\n", "max_tokens": 16},  # noqa: RUF001
    "long-prompt": {"prompt": LOGBOOK, "max_tokens": 12},
    "chat-ends-on-eos": {"messages": chat("What is the capital of France?"), "max_tokens": 40},
    "chat-follow-up": {
        "messages": chat("Name a planet.", "Mars.", "Tell me about it."),
        "max_tokens": 20,
    },
}
TINY_CASES = {
    "completion": {"prompt": "a quick brown fox jumps über the lazy dog " * 4, "max_tokens": 12},
    "chat": {"messages": chat("is <b> & é safe", "yes", "good"), "max_tokens": 12},
    "penalty": {"prompt": "the lazy dog", "max_tokens": 24, "repetition_penalty": 1.5},
}


def record(source, cases):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return {name: answer(model, tokenizer, request) for name, request in cases.items()}


def answer(model, tokenizer, request):
    if "messages" in request:
        inputs = tokenizer.apply_chat_template(
            request["messages"], add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
    else:
        inputs = tokenizer(request["prompt"], return_tensors="pt")
    prompt = inputs["input_ids"][0].tolist()
    output = model.generate(
        inputs["input_ids"],
        attention_mask=inputs["attention_mask"],
        do_sample=False,
        max_new_tokens=request["max_tokens"],
        repetition_penalty=request.get("repetition_penalty", 1.0),
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = output.sequences[0, len(prompt) :].tolist()
    logprobs = torch.cat(output.logits).log_softmax(-1)
    return {
        "request": request,
        "prompt_token_ids": prompt,
        "token_ids": tokens,
        "logprobs": [round(logprobs[at, token].item(), 5) for at, token in enumerate(tokens)],
        "text": tokenizer.decode(tokens, skip_special_tokens=True),
        "finish_reason": "stop" if tokens[-1] == tokenizer.eos_token_id else "length",
    }


def main():
    with tempfile.TemporaryDirectory() as folder:
        reference = {
            "recorded_with": {"torch": torch.__version__, "transformers": transformers.__version__},
            "model": MODEL,
            "cases": record(MODEL, CASES),
            "tiny_models": {
                variant: record(write_model(Path(folder, variant), variant), TINY_CASES)
                for variant in VARIANTS
            },
        }
    text = json.dumps(reference, indent=2, ensure_ascii=False)
    # A list of numbers goes on one line.
    text = re.sub(r"\[\n[-+\de.,\s]+\]", lambda found: json.dumps(json.loads(found[0])), text)
    path = Path(__file__).with_name("reference.json")
    path.write_text(text + "\n", encoding="utf-8")
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
