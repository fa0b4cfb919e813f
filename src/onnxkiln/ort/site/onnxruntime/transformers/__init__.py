"""What optimum needs to run a model. The tools that rewrite one are found if onnxruntime is installed."""

import sys
from pkgutil import extend_path

__path__ = extend_path(__path__, __name__)
sys.path += __path__[1:]  # those tools import each other by their bare names
