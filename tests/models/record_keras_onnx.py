"""Export the small Keras models that the ONNX tests run. It needs TensorFlow and tf2onnx.

Keras 3 exports through tf2onnx itself. Only from Keras 2 does that make a node of a GRU.
"""

import os
from pathlib import Path

os.environ["KERAS_BACKEND"] = "tensorflow"

import keras
import numpy as np
import tensorflow as tf
import tf2onnx
import tf_keras

FOLDER = Path(__file__).parent


def model(package, *layers):
    made = package.Sequential([package.Input((None, 3)), *layers, package.layers.Dense(2)])
    made(np.ones((2, 4, 3), np.float32))
    random = np.random.default_rng(0)
    made.set_weights([random.uniform(-0.7, 0.7, each.shape) for each in made.get_weights()])
    return made


def main():
    layers = keras.layers
    stacked = [layers.LSTM(5, return_sequences=True), layers.LSTM(5)]
    mixed = [layers.Bidirectional(layers.LSTM(4, return_sequences=True)), layers.GRU(2)]
    backwards = [layers.LSTM(4, return_sequences=True, go_backwards=True)]
    for name, each in {"stacked": stacked, "mixed": mixed, "backwards": backwards}.items():
        model(keras, *each).export(FOLDER / f"keras3_{name}.onnx", "onnx", verbose=False)
    older = model(tf_keras, tf_keras.layers.GRU(5, return_sequences=True))
    signature = [tf.TensorSpec((None, None, 3), name="x")]
    path = str(FOLDER / "keras2_gru.onnx")
    tf2onnx.convert.from_function(tf.function(older), signature, output_path=path)


if __name__ == "__main__":
    main()
