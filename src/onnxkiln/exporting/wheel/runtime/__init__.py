"""What a wheel runs. It gets a copy of these modules, and of the parts of onnxkiln that they import."""
