"""Print fastembed's vectors for some texts, from this process and from two workers.

Usage: with_fastembed.py onnxkiln|onnxruntime FOLDER WIDTH TEXT...
"""

import json
import sys


def main(runtime, folder, width, *texts):
    if runtime == "onnxkiln":  # a worker never comes here
        import onnxkiln

        onnxkiln.replace_onnxruntime()
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model("local", PoolingType.MEAN, True, ModelSource(hf="local"), int(width))
    client = TextEmbedding("local", cache_dir=folder, specific_model_path=folder, threads=1)
    here, in_workers = (list(client.embed(texts, batch_size=2, parallel=workers)) for workers in (None, 2))
    engine = getattr(client.model.model, "explain", str)()
    print(json.dumps({"here": here, "workers": in_workers, "engine": engine}, default=lambda x: x.tolist()))


if __name__ == "__main__":
    main(*sys.argv[1:])
