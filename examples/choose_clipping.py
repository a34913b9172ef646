"""A recurrent network blows up, and trains once its gradients are clipped.

It reads 8×8 handwritten digits four pixels at a time. The data is scikit-learn's copy of "Optical
Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak.
"""

import argparse

import keras
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_gradcb as gradcb

# Too high for plain SGD on this network, which is the case that clipping is for.
LEARNING_RATE = 0.3
EPOCHS = 15

images, labels = load_digits(return_X_y=True)
sequences = (images / 16).astype("float32").reshape(-1, 16, 4)
x, x_test, y, y_test = train_test_split(
    sequences, labels, train_size=44 * 32, random_state=0, stratify=labels
)


def make_model(seed, **clipping):
    keras.utils.set_random_seed(seed)
    recurrent = keras.layers.SimpleRNN(48, activation="relu", name="rnn")
    layers = [keras.Input((16, 4)), recurrent, keras.layers.Dense(10, name="logits")]
    model = keras.Sequential(layers, name="reader")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(LEARNING_RATE, **clipping), loss)
    return model


def train(title, model, *callbacks):
    """Returns the held-out accuracy, or `None` if the run blew up."""
    history = gradcb.GradientHistory()
    callbacks = [*callbacks, history, gradcb.GradientNaNCheck()]
    try:
        model.fit(x, y, epochs=EPOCHS, verbose=0, callbacks=callbacks)
    except gradcb.NonFiniteGradientError as error:
        print(f"  {title:22}blew up at step {error.step}")
        return None
    accuracy = np.mean(keras.ops.convert_to_numpy(model(x_test)).argmax(axis=1) == y_test)
    print(f"  {title:22}{accuracy:.0%} right, largest norm {history.global_norms.max():.3g}")
    return accuracy


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, default=2, help="how many seeds to try")
for seed in range(parser.parse_args().seeds):
    model = make_model(seed)
    survey = gradcb.survey_gradients(model, x, y, verbose=0)
    limit = survey.suggest_global_clipnorm()
    if seed == 0:
        print(survey)
    print(f"\nSeed {seed}")
    unclipped = train("no clipping:", model)
    clipped = train(f"global_clipnorm={limit:.2f}:", make_model(seed, global_clipnorm=limit))
    auto_clipped = train("GradientAutoClip():", make_model(seed), gradcb.GradientAutoClip())
