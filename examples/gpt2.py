"""GPT-2 in plain NumPy: load its weights, fine-tune it on a text file, and let it write.

    python examples/gpt2.py --prompt "The gradient of"
    python examples/gpt2.py --train letters.txt --steps 100 --prompt "Dear"

The model is `distilbert/distilgpt2` from Hugging Face, 350 MB, or any GPT-2 in a folder.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tqdm import trange

import nbtrace as nt

DEFAULT_MODEL = "distilbert/distilgpt2"
FILES = ["config.json", "model.safetensors", "tokenizer.json"]


def load(model):
    """The weights by name, the configuration and the tokeniser of a folder or a hub's model."""
    folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=FILES))
    config, weights, tokeniser = (folder / name for name in FILES)
    params = {
        name.removeprefix("transformer."): array
        for name, array in load_file(weights).items()
        if not name.endswith((".attn.bias", ".attn.masked_bias"))  # stored masks, not weights
    }
    return params, json.loads(config.read_text()), Tokenizer.from_file(str(tokeniser))


def linear(params, name, x):
    return x @ params[f"{name}.weight"] + params[f"{name}.bias"]


def layer_norm(params, name, x):
    centred = x - x.mean(axis=-1, keepdims=True)
    spread = np.sqrt(np.mean(centred**2, axis=-1, keepdims=True) + 1e-5)
    return centred / spread * params[f"{name}.weight"] + params[f"{name}.bias"]


def gelu(x):
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def attention(params, name, x, heads):
    batch, length, width = x.shape
    joined = linear(params, f"{name}.c_attn", x).reshape(batch, length, 3, heads, width // heads)
    query, key, value = joined.transpose(2, 0, 3, 1, 4)
    scores = query @ key.swapaxes(-1, -2) / (width // heads) ** 0.5
    scores = np.where(np.arange(length) <= np.arange(length)[:, None], scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    mixed = weights / weights.sum(axis=-1, keepdims=True) @ value
    return linear(params, f"{name}.c_proj", mixed.transpose(0, 2, 1, 3).reshape(x.shape))


def features(params, tokens, config):
    x = params["wte.weight"][tokens] + params["wpe.weight"][: tokens.shape[1]]
    for layer in [f"h.{number}" for number in range(config["n_layer"])]:
        normed = layer_norm(params, f"{layer}.ln_1", x)
        x = x + attention(params, f"{layer}.attn", normed, config["n_head"])
        hidden = linear(params, f"{layer}.mlp.c_fc", layer_norm(params, f"{layer}.ln_2", x))
        x = x + linear(params, f"{layer}.mlp.c_proj", gelu(hidden))
    return layer_norm(params, "ln_f", x)


def logits(params, tokens, config):
    return features(params, tokens, config) @ params["wte.weight"].T


def loss(params, tokens, targets, config):
    scores = logits(params, tokens, config).reshape(targets.size, -1)
    scores = scores - scores.max(axis=-1, keepdims=True)
    chosen = scores[np.arange(targets.size), targets.ravel()]
    return np.mean(np.log(np.exp(scores).sum(axis=-1)) - chosen)


def training_step(params, config, rate):
    """One native call for the forward, the backward and AdamW's update of these Tensors."""
    optimiser = nt.optim.AdamW(params.values(), lr=rate)
    gm = nt.GradManager().attach(list(params.values()))

    @nt.trace
    def step(tokens, targets):
        with gm:
            value = loss(params, tokens, targets, config)
            gm.backward(value)
        optimiser.step()
        optimiser.zero_grad()
        return value

    return step


def fine_tune(params, config, text, rng, args):
    step = training_step(params, config, args.rate)
    losses = []
    with trange(args.steps, unit="step") as progress:
        for _ in progress:
            starts = rng.integers(len(text) - args.length, size=(args.batch, 1))
            positions = starts + np.arange(args.length)
            losses.append(step(text[positions], text[positions + 1]).item())
            progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at last")


@nt.trace
def next_logits(params, tokens, config):
    """The length changes at every call, so it becomes symbolic: two compiles serve all."""
    return features(params, tokens[None], config)[0, -1] @ params["wte.weight"].T


def generate(params, config, tokens, rng, args):
    for _ in range(args.tokens):
        scores = next_logits(params, np.array(tokens[-config["n_positions"] :]), config).numpy()
        likely = np.argsort(scores)[-args.top :]
        tokens = [*tokens, int(likely[np.argmax(scores[likely] + rng.gumbel(size=args.top))])]
    return tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--train", type=Path, metavar="FILE", help="a text to fine-tune on first")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=128, help="tokens in each example")
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--prompt", default="The best way to learn how a compiler works is")
    parser.add_argument("--tokens", type=int, default=40, help="how many to write")
    parser.add_argument("--top", type=int, default=20, help="draw among so many likely tokens")
    args = parser.parse_args()

    if min(args.steps, args.batch, args.length, args.top) < 1:
        parser.error("--steps, --batch, --length and --top must be at least 1")
    try:
        prose = args.train and args.train.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.train} as UTF-8 text: {error}")
    try:
        params, config, tokeniser = load(args.model)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load the model {args.model}: {error}")
    params = {name: nt.tensor(params.pop(name), np.float32) for name in list(params)}
    rng = np.random.default_rng(0)
    if args.train:
        text = np.array(tokeniser.encode(prose).ids)
        if len(text) <= args.length:
            parser.error(f"{args.train} has only {len(text)} tokens: give a smaller --length")
        fine_tune(params, config, text, rng, args)
    prompt = tokeniser.encode(args.prompt).ids or [config["bos_token_id"]]
    print(tokeniser.decode(generate(params, config, prompt, rng, args)))


if __name__ == "__main__":
    main()
