"""Check models that are written here in Keras and carry published weights, and a published int8 file.

pip install --target exports/hub huggingface_hub safetensors
PYTHONPATH=exports/hub python -m scripts.published [whisper] [distilgpt2] [minilm-int8]
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np

import xrt
from xrt.render import view

FOLDER = Path(__file__).resolve().parent.parent / "exports" / "published"
Weights = dict[str, np.ndarray]


def fetched(repository: str, name: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, name, local_dir=FOLDER / "downloads" / repository)


def _weights(repository: str, prefix: str) -> Weights:
    from safetensors.numpy import load_file

    found = load_file(fetched(repository, "model.safetensors"))
    return {name.removeprefix(prefix): array for name, array in found.items()}


def _applied(layer: Any, x: Any, *weights: np.ndarray) -> Any:
    result = layer(x)
    layer.set_weights(weights)
    return result


def _dense(x: Any, kernel: np.ndarray, *bias: np.ndarray) -> Any:
    from keras import layers

    return _applied(layers.Dense(kernel.shape[1], use_bias=bool(bias)), x, kernel, *bias)


def _norm(x: Any, w: Weights, name: str) -> Any:
    from keras import layers

    return _applied(layers.LayerNormalization(epsilon=1e-5), x, w[f"{name}.weight"], w[f"{name}.bias"])


def _heads(x: Any) -> Any:
    from keras import layers, ops

    return ops.transpose(layers.Reshape((x.shape[1] or -1, x.shape[2] // 64, 64))(x), (0, 2, 1, 3))


def _attended(query: Any, keys: Any, values: Any) -> Any:
    from keras import layers, ops

    mixed = ops.matmul(ops.softmax(ops.matmul(query, ops.swapaxes(keys, 2, 3)) / 8), values)
    return layers.Reshape((query.shape[2], query.shape[1] * 64))(ops.transpose(mixed, (0, 2, 1, 3)))


def _mel_filters() -> np.ndarray:
    """80 triangles of equal area on Slaney's scale, which is linear below 1 kHz."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(8) / step, 82)
    edges, bins = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15))), np.linspace(0, 8000, 201)
    triangles = [np.interp(bins, edges[i : i + 3], [0, 2 / (edges[i + 2] - edges[i]), 0]) for i in range(80)]
    return np.stack(triangles, 1).astype(np.float32)


def whisper() -> Any:
    """Whisper-tiny's encoder, from 30 s of sound at 16 kHz."""
    import keras
    from keras import layers, ops

    w, audio = _weights("openai/whisper-tiny", "model.encoder."), keras.Input((480_000,), name="audio")
    real, imaginary = ops.stft(audio, 400, 160, 400)
    x = ops.log10(ops.maximum(ops.matmul((real**2 + imaginary**2)[:, :-1], _mel_filters()), 1e-10))
    x = (ops.maximum(x, ops.max(x, (1, 2), keepdims=True) - 8) + 4) / 4
    for name, stride in (("conv1", 1), ("conv2", 2)):
        convolution = layers.Conv1D(384, 3, stride, activation="gelu")
        x = _applied(convolution, layers.ZeroPadding1D(1)(x), w[f"{name}.weight"].T, w[f"{name}.bias"])
    x = x + w["embed_positions.weight"][None]

    def linear(x: Any, name: str) -> Any:
        return _dense(x, w[f"{name}.weight"].T, *([w[f"{name}.bias"]] if f"{name}.bias" in w else []))

    for block in (f"layers.{index}" for index in range(4)):
        h = _norm(x, w, f"{block}.self_attn_layer_norm")
        h = _attended(*(_heads(linear(h, f"{block}.self_attn.{part}_proj")) for part in "qkv"))
        x = x + linear(h, f"{block}.self_attn.out_proj")
        x = x + linear(
            ops.gelu(linear(_norm(x, w, f"{block}.final_layer_norm"), f"{block}.fc1"), False), f"{block}.fc2"
        )
    return keras.Model(audio, _norm(x, w, "layer_norm"))


def distilgpt2() -> Any:
    """One token in, with the keys and values of those before it. Out come the scores and the longer cache."""
    import keras
    from keras import layers, ops

    w = _weights("distilbert/distilgpt2", "transformer.")
    inputs = {name: keras.Input((1,), dtype="int32", name=name) for name in ("token", "position")}
    inputs["cache"] = keras.Input((12, 12, None, 64), name="cache")
    token, position = (
        _applied(layers.Embedding(*w[table].shape), inputs[name], w[table])
        for name, table in (("token", "wte.weight"), ("position", "wpe.weight"))
    )
    x, cache = token + position, []

    def linear(x: Any, name: str) -> Any:
        return _dense(x, w[f"{name}.weight"], w[f"{name}.bias"])

    for block in (f"h.{index}" for index in range(6)):
        query, *new = map(_heads, ops.split(linear(_norm(x, w, f"{block}.ln_1"), f"{block}.attn.c_attn"), 3, -1))
        cache += [ops.concatenate([inputs["cache"][:, len(cache) + i], part], 2) for i, part in enumerate(new)]
        x = x + linear(_attended(query, *cache[-2:]), f"{block}.attn.c_proj")
        x = x + linear(ops.gelu(linear(_norm(x, w, f"{block}.ln_2"), f"{block}.mlp.c_fc")), f"{block}.mlp.c_proj")
    model = keras.Model(inputs, {"logits": _dense(_norm(x, w, "ln_f"), w["wte.weight"].T), "next": ops.stack(cache, 1)})
    result = {"next": np.zeros((1, 12, 12, 0, 64), np.float32)}
    for place, word in enumerate([464, 1578, 1829, 286]):  # "The United States of"
        result = model(
            {"token": np.int32([[word]]), "position": np.int32([[place]]), "cache": np.asarray(result["next"])}
        )
    assert np.argmax(result["logits"]) == 2253, "it should go on with ' America'"
    return model


def keras_model(name: str, **options: Any) -> list[xrt.Report]:
    if not (path := FOLDER / f"{name}.keras").exists():
        {"whisper": whisper, "distilgpt2": distilgpt2}[name]().save(path)
    return [xrt.check(path, out=FOLDER / name, no_cache=True, **options)]


def minilm_int8() -> list[xrt.Report]:
    """Alone, and then against its float file on a few sentences, and on random words."""
    repository, out = "Xenova/all-MiniLM-L6-v2", FOLDER / "minilm-int8"
    whole, small = (fetched(repository, f"onnx/{name}.onnx") for name in ("model", "model_quantized"))
    words = Path(fetched(repository, "vocab.txt")).read_text(encoding="utf-8").split("\n")
    texts = [
        "the cat sat on the mat all day",
        "please send me the report before next friday",
        "rain is expected in the north by evening",
    ]
    ids = np.int64([[101, *map(words.index, text.split()[:7]), 102] for text in texts])
    noise = np.random.default_rng(0).integers(1000, 20_000, (8, 64))
    both = [
        {"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": np.zeros_like(x)} for x in (ids, noise)
    ]
    return [
        xrt.check(small, inputs=both[1], out=out, no_cache=True),
        *(xrt.check(whole, onnx=small, inputs=rows, only_inputs=True, out=out, no_cache=True) for rows in both),
    ]


WORK = {
    "whisper": lambda: keras_model("whisper", range={"audio": (-1, 1)}),
    "distilgpt2": lambda: keras_model("distilgpt2", state={"next": "cache"}),
    "minilm-int8": minilm_int8,
}

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(WORK):
        raise SystemExit(__doc__)
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[1:] or WORK:
        for report in WORK[name]():
            print(f"== {name}, {report.models[0].seconds:.0f} s\n{view.screen(report)}\n", flush=True)
