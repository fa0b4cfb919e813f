"""The classes that onnxruntime defines in Python."""

from onnxkiln import InferenceSession, IOBinding, OrtValue

Session = InferenceSession

__all__ = ["IOBinding", "InferenceSession", "OrtValue", "Session"]
