"""The ONNX operators, one module per family. The registry imports each when a model first needs it."""
