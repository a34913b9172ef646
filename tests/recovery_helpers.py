"""Things that happen to a run from outside, and a record of its states."""

import keras
from helpers import values

import keras_gradcb as gradcb


def trained_state(model):
    rate = model.optimizer.learning_rate
    return values([*model.weights, *(v for v in model.optimizer.variables if v is not rate)])


class Timeline(gradcb.GradientCallback):
    """The weights and the optimizer's variables after each step, and before the first."""

    def __init__(self):
        super().__init__()
        self.states, self.reports = {}, {}

    def on_train_batch_begin(self, batch, logs=None):
        if not self.states and self.model.optimizer.built:
            self.first = trained_state(self.model)

    def on_gradients(self, report):
        if hasattr(self, "first"):
            self.states.setdefault(report.step - 1, self.first)
        self.states[report.step], self.reports[report.step] = trained_state(self.model), report


class ScaleWeights(gradcb.GradientCallback):
    """Multiplies the weights after these steps."""

    def __init__(self, *steps, factor=1000.0):
        super().__init__()
        self.steps, self.factor = steps, factor

    def on_gradients(self, report):
        if report.step in self.steps:
            for weight in self.model.trainable_weights:
                weight.assign(keras.ops.convert_to_numpy(weight) * self.factor)


class Leap(gradcb.GradientCallback):
    """Makes one step this many times too long."""

    def __init__(self, step, factor):
        super().__init__()
        self.step, self.factor = step, factor

    def gradient_request(self, step):
        return gradcb.GradientRequest(learning_rate_factor=self.factor if step == self.step else 1)


class Preempted(Exception):
    pass


class Preempt(gradcb.GradientCallback):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def on_gradients(self, report):
        if report.step == self.step:
            raise Preempted


def actions(recovery):
    return [(incident.step, incident.action) for incident in recovery.incidents]


def rewinds(recovery):
    return [incident for incident in recovery.incidents if incident.action == "rewound"]
