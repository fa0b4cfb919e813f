"""Reading models. No other package imports onnx."""
