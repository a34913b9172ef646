"""The learning rate is too high or too low, also through its momentum or its schedule.

The rate is blamed only on evidence. Where unscaled data or a ReLU in a recurrent layer makes an
ordinary rate fail, the evidence counts against them instead. The size of a step is measured on a
copy of the optimizer, since Lamb and Adafactor scale it by the weights. In a `MultiOptimizer` the
one that trains the most parameters is judged, and a trial scales all rates together.

| Evidence | Severity |
| --- | --- |
| The rate is 0 before a fit, or SGD must overshoot (see `exploding`) with well-scaled kernels and
  data | Problem |
| One step changes the kernels by over {steps.HUGE_STEP:.0%} of their size, or under
  {steps.TINY_STEP:g} | Note |
| After a fit, the steps are large, kernels have grown {diverged.GROWN} times, and layers are
  damaged or the loss is above that of fresh weights | Problem |
| In a fit, the median loss of 20 steps is {diverged.ABOVE_BEST} times its lowest, or
  {diverged.ABOVE_FIRST} times the first | Problem |
| In a fit, the loss is flat, and no kernel moves by {steps.TINY_STEP:g} of its size a step |
  Warning. Not after the first of several epochs, or once the rate has risen: it may be warming up |
| The model is no better than a constant, and an epoch's loss rose to {diverged.ABOVE_FIRST} times
  an earlier one's | Problem |
| At a high rate, layers are damaged, the model is no better than a constant, and a linear model is
  far better | Problem |
| After a fit, a linear model is far better, and the kernels have changed by under
  {stalled.MOVED_LITTLE:.0%} | Warning |
| One step changes pretrained kernels by over {fine_tuning.SAFE_FOR_PRETRAINED:.0%} of their size,
  or a large transformer's by {fine_tuning.SAFE_FOR_TRANSFORMER:.1%} | Warning. A problem once the
  model is no better than a constant |
| For the last {schedules.DEAD_SHARE:.0%} of the fit, a schedule holds the rate under
  {schedules.DEAD_RATE:.0%} of its peak, though the loss was still falling | Warning, unless the
  model has mastered its task |
| In a trial, a lower rate learns twice as much | Problem; a warning if the model's rate learns too
  |
| In a trial, a higher rate learns what the model's would need over {trials.SLOW:,} steps for |
  Warning; a problem from {trials.STALLED:,}. Not during a warm-up |
| In a trial, a higher rate ends with a loss that is {trials.MUCH_LOWER} times lower, and fell three
  times as far | Warning from {trials.FAR_LOWER} times, or if the model's would need over
  {trials.SLOWISH:,} steps. Otherwise, or if the fit has those steps, a note |
| In a trial, a higher rate ends {trials.FAR_LOWER} times lower, by {trials.WIDE_GAP:.0%} of the
  first loss, but the loss fell over a third as far at the model's rate | Note |

Another rate must lower the loss by {trials.WORTHWHILE:.0%} more to count. None is advised that
would itself be reported: a task that Adam learns only at a rate over {trials.ABSURD_RATE} is
`unscaled`.

A trial run *learns* if its loss falls, and ends a tenth below its loss with shuffled targets. A
fall alone is had by predicting the mean.

Fixes: the rate that a trial found, a tenth or a hundredth of one that diverged, the usual momentum
and epsilon, and a schedule that lasts.
"""

from keras_gradcb._diagnosis.checks.learning_rate.diverged import (
    damage_on_easy_data,
    damaged_layers,
    diverged_epochs,
    diverging_fit,
    grown_kernels,
)
from keras_gradcb._diagnosis.checks.learning_rate.fine_tuning import (
    for_pretrained_weights,
    lost_pretraining,
)
from keras_gradcb._diagnosis.checks.learning_rate.first_step import overshooting, unusual
from keras_gradcb._diagnosis.checks.learning_rate.fixing import fixes
from keras_gradcb._diagnosis.checks.learning_rate.schedules import dead_schedule
from keras_gradcb._diagnosis.checks.learning_rate.stalled import stalled_fit, too_slow
from keras_gradcb._diagnosis.checks.learning_rate.trials import in_trial

MAY_PASS = True
