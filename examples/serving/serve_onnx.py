# /// script
# requires-python = ">=3.14"
# dependencies = ["numpy", "onnxruntime>=1.32.0", "pillow"]
# ///
"""Serve the model.onnx of `dac export RUN --onnx`, with neither torch nor dac.

    uv run --python 3.14 serve_onnx.py RUN/export/model.onnx             # serves on port 8000
    curl --data-binary @photo.jpg http://127.0.0.1:8000
    uv run --python 3.14 serve_onnx.py RUN/export/model.onnx photo.jpg   # or answers once

ONNX Runtime has no build for Python 3.15 yet.
"""

import argparse
import io
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

MAX_REQUEST_BYTES = 32 * 2**20


class Classifier:
    def __init__(self, path: Path) -> None:
        self.session = onnxruntime.InferenceSession(path)
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.class_names = json.loads(metadata["class_names"])
        self.transform = json.loads(metadata["transform"])

    def preprocess(self, image: Image.Image) -> Any:
        """Resize as in training, to 3 x size x size in [0, 1]. The graph normalises."""
        if image.mode[0] in "IF":
            raise ValueError(f"Expected an 8-bit image, got mode {image.mode}.")
        image = ImageOps.exif_transpose(image).convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        size, target, mode = (self.transform[key] for key in ("size", "resize_size", "resize_mode"))
        if mode == "shortest":
            width, height = (int(target * side / min(image.size)) for side in image.size)
        else:  # fit the longer side, or change the aspect ratio
            sides = image.size if mode == "longest" else (1, 1)
            width, height = (max(1, round(side / (max(sides) / target))) for side in sides)
        left, top = (  # crop or pad around the centre
            -round((side - size) / 2) if side > size else (size - side) // 2
            for side in (width, height)
        )
        square = Image.new("RGB", (size, size), tuple(self.transform["fill_color"]))
        square.paste(image.resize((width, height), self.transform["interpolation"]), (left, top))
        return np.asarray(square, np.float32).transpose(2, 0, 1) / 255

    def predict(self, content: bytes) -> dict[str, Any]:
        images = self.preprocess(Image.open(io.BytesIO(content)))[None]
        logits = self.session.run(["logits"], {"images": images})[0][0]
        if np.isnan(logits).any():  # a D3 model rejected the image
            return {"label": None, "confidence": None, "logits": None}
        confidence = float(1 / np.exp(logits - logits.max()).sum())
        label = self.class_names[logits.argmax()]
        return {"label": label, "confidence": confidence, "logits": logits.tolist()}


def create_server(classifier: Classifier, port: int) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            try:
                if (
                    not 0
                    < (length := int(self.headers["Content-Length"] or 0))
                    <= MAX_REQUEST_BYTES
                ):
                    raise ValueError(f"Send an image of at most {MAX_REQUEST_BYTES} bytes.")
                status, answer = 200, classifier.predict(self.rfile.read(length))
            except (OSError, ValueError, Image.DecompressionBombError) as error:
                status, answer = 400, {"error": str(error)}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path, nargs="*")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    classifier = Classifier(arguments.model)
    for path in arguments.images:
        print(json.dumps(classifier.predict(path.read_bytes())))
    if not arguments.images:
        server = create_server(classifier, arguments.port)
        print(f"Listening on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
