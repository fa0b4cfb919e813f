"""The parts of onnxruntime's interface that sessions offer."""
