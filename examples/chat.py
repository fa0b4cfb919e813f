"""Chat with SmolLM2 in 4 bits. First make the model, with `pip install onnxruntime-genai torch transformers`:

    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -o smollm2 \\
        -p int4 -e cpu --extra_options hf_token=false
    python examples/chat.py smollm2

Each line that you type is a turn.
"""

import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import onnxkiln

LONGEST_ANSWER = 200


def main(folder, turns):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    end = tokenizer.token_to_id("<|im_end|>")
    stream = onnxkiln.InferenceSession(folder / "model.onnx").stream()  # it keeps the keys and values
    seen = 0

    def next_token(ids):
        nonlocal seen
        seen += len(ids)
        feeds = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, seen), np.int64)}
        (logits,) = stream.run(["logits"], feeds)
        return int(logits[0, -1].argmax())

    before = "<|im_start|>system\nYou are a helpful assistant."
    for turn in turns:
        prompt = f"{before}<|im_end|>\n<|im_start|>user\n{turn.strip()}<|im_end|>\n<|im_start|>assistant\n"
        answer, token, before = [], next_token(tokenizer.encode(prompt).ids), ""
        while token != end and len(answer) < LONGEST_ANSWER:
            answer.append(token)
            token = next_token([token])
        print(tokenizer.decode(answer), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.stdin)
