"""Download pretrained models, save them as SavedModels, and check each one.

    python scripts/pretrained.py            # save what is missing, then check all
    python scripts/pretrained.py --save     # only save

Saving needs keras-hub, which does not import under Keras 3.16. Install it apart from xrt and point at it:

    pip install --target exports/hub --no-deps 'keras<3.16' keras-hub
    pip install --target exports/hub huggingface_hub safetensors regex kagglehub tokenizers sentencepiece
    PYTHONPATH=exports/hub python scripts/pretrained.py --save
"""

import argparse
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent.parent / "exports" / "pretrained"
PRESETS = {
    "resnet18": "hf://timm/resnet18.a1_in1k",
    "distilbert": "hf://distilbert/distilbert-base-uncased",
    "minilm": "hf://sentence-transformers/all-MiniLM-L6-v2",
}


def save(name: str) -> None:
    import keras_hub
    import tensorflow as tf

    if name == "resnet18":
        model = keras_hub.models.ImageClassifier.from_preset(PRESETS[name], preprocessor=None)
        signature = tf.TensorSpec([None, 224, 224, 3], tf.float32, "images")
    else:
        model = keras_hub.models.Backbone.from_preset(PRESETS[name])
        signature = {key: tf.TensorSpec([None, None], tf.int32, key) for key in model.input}
    model.export(FOLDER / name, input_signature=[signature], verbose=False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--save", action="store_true", help="save the models and check nothing")
    only_save = parser.parse_args().save
    for name in PRESETS:
        if not (FOLDER / name).exists():
            save(name)
    if only_save:
        return 0
    import xrt
    from xrt.render.terminal import render

    reports = [xrt.check(FOLDER / name, out=FOLDER.parent / name, no_cache=True) for name in PRESETS]
    for name, report in zip(PRESETS, reports):
        print(f"== {name}\n{render(report)}\n")
    return max(report.exit_code for report in reports)


if __name__ == "__main__":
    sys.exit(main())
