"""Writes changes to a program as code. Which change suits a finding is said in its check's file."""

from keras_gradcb._diagnosis.fixes.fix import Fix
from keras_gradcb._diagnosis.fixes.settings import NotWritable
from keras_gradcb._diagnosis.fixes.source import Code, as_arguments, as_code, is_from_keras
