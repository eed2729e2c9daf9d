"""Rank sentences by how close they are to a query: python examples/embed_text.py QUERY SENTENCE..."""

import argparse

import numpy as np
from tokenizers import CompiledTokenizer, Tokenizer

import strop

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def embed(model: strop.Model, tokenizer: CompiledTokenizer, text: str) -> np.ndarray:
    """A unit vector. The model was compiled once for all lengths, so the text needs no padding."""
    tokens = tokenizer.encode(text, padding=None)
    feeds = {"input_ids": [tokens.ids], "attention_mask": [tokens.attention_mask], "token_type_ids": [tokens.type_ids]}
    mean = model.run(feeds)["last_hidden_state"][0].mean(axis=0)
    return mean / np.linalg.norm(mean)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query")
    parser.add_argument("sentences", nargs="+")
    parser.add_argument("--model", default=f"hf://{REPOSITORY}/onnx/model.onnx")
    arguments = parser.parse_args()

    model, tokenizer = strop.load(arguments.model), Tokenizer.from_pretrained(REPOSITORY).compile()
    query = embed(model, tokenizer, arguments.query)
    ranked = [(query @ embed(model, tokenizer, sentence), sentence) for sentence in arguments.sentences]
    for similarity, sentence in sorted(ranked, reverse=True):
        print(f"{similarity:5.2f}  {sentence}")


if __name__ == "__main__":
    main()
