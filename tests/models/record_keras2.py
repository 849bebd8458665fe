"""Write the Keras 2 files beside this one, and what Keras computes with them.

Run it by hand, with TensorFlow and tf-keras installed. The tests need neither.
"""

from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras as keras
from tf_keras import layers
from tf_keras.src.layers.rnn.cudnn_gru import CuDNNGRU
from tf_keras.src.layers.rnn.cudnn_lstm import CuDNNLSTM

HERE = Path(__file__).parent
RANDOM = np.random.default_rng(0)
INPUTS = RANDOM.normal(size=(2, 5, 3)).astype(np.float32)
MASK = np.array([[0, 1, 1, 0, 1], [1, 1, 1, 0, 0]], bool)
ALL = {"return_sequences": True}


def side_by_side(*members):
    inputs = keras.Input((None, 3))
    model = keras.Model(inputs, [each(inputs) for each in members])
    model.set_weights([RANDOM.normal(0, 0.7, each.shape) for each in model.get_weights()])
    return model


def outputs(layer):
    inputs, mask = INPUTS, MASK
    if getattr(layer, "time_major", False):
        inputs, mask = inputs.swapaxes(0, 1), mask.T
    return layer(tf.constant(inputs), mask=tf.constant(mask)).numpy()


def record_standard():
    hard = {"recurrent_activation": "hard_sigmoid", **ALL}
    outer = [
        layers.GRU(4, reset_after=False, name="hard_gru", **hard),
        layers.LSTM(4, time_major=True, name="time_major", **ALL),
        layers.Bidirectional(layers.GRU(4, **ALL), name="both"),
        layers.RNN([layers.GRUCell(4), layers.GRUCell(4)], name="stack", **ALL),
    ]
    # Of one shape, and the frozen one is stored last.
    inner = [
        layers.LSTM(3, go_backwards=True, trainable=False, name="frozen", **hard),
        layers.LSTM(3, name="trained", **ALL),
    ]
    model = side_by_side(*outer, keras.Sequential(inner, name="inner"))
    model.save(HERE / "keras2.h5")
    model.save(HERE / "keras2.keras")
    return {layer.name: outputs(layer) for layer in outer + inner}


def record_cudnn():
    """These layers run only on a GPU, so Keras converts their weights for its plain ones."""
    model = side_by_side(
        CuDNNGRU(4, name="cudnn_gru", **ALL), CuDNNLSTM(4, name="cudnn_lstm", **ALL)
    )
    model.save(HERE / "keras2_cudnn.h5")
    plain = [layers.GRU(4, name="cudnn_gru", **ALL), layers.LSTM(4, name="cudnn_lstm", **ALL)]
    side_by_side(*plain).load_weights(HERE / "keras2_cudnn.h5")
    return {layer.name: outputs(layer) for layer in plain}


def record_weights():
    both = layers.Bidirectional(layers.LSTM(4, **ALL), name="weights_only")
    side_by_side(both).save_weights(HERE / "keras2_weights.h5")
    return {both.name: outputs(both)}


if __name__ == "__main__":
    recorded = record_standard() | record_cudnn() | record_weights()
    np.savez(HERE / "keras2_outputs.npz", inputs=INPUTS, mask=MASK, **recorded)
