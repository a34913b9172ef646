"""ZClip (Kumar et al., 2025, arXiv:2504.02507) as a callback of your own."""

from functools import partial

import keras
import numpy as np

import keras_gradcb as gradcb


def clipped(norm, mean, std):  # Runs inside the compiled step.
    z = (norm - mean) / (std + 1e-12)
    return keras.ops.where(z > 2.5, mean + 2.5**2 * std / z, norm)


class ZClip(gradcb.GradientCallback):
    def on_train_begin(self, logs=None):
        self.warmup, self.mean, self.std = [], np.inf, 0.0

    def gradient_request(self, step):
        return gradcb.GradientRequest(clip_norm=partial(clipped, mean=self.mean, std=self.std))

    def on_gradients(self, report):
        if not report.nonfinite and len(self.warmup) == 25:
            self.gradient_run.log("zclip/threshold", self.mean + 2.5 * self.std)
            norm = float(clipped(report.global_norm, self.mean, self.std))
            self.mean = 0.97 * self.mean + 0.03 * norm
            self.std = (0.97 * self.std**2 + 0.03 * (norm - self.mean) ** 2) ** 0.5
        elif not report.nonfinite:
            self.warmup.append(report.global_norm)
            if len(self.warmup) == 25:
                self.mean, self.std = np.mean(self.warmup), np.std(self.warmup)


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    x, model = np.random.normal(size=(6400, 4)), keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mae")
    model.fit(x, x.sum(axis=1), callbacks=[ZClip(), gradcb.GradientTensorBoard()], verbose=2)
