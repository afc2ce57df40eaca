"""Pack real images into shards, then train on them from disk and over HTTP with the same pipeline.

The images are scikit-learn's 1,797 handwritten digits (E. Alpaydin and C. Kaynak, UCI Machine Learning
Repository, CC BY 4.0), enlarged and stored as JPEG.
"""

import argparse
import http.server
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

import shardline as sl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def pack(folder):
    """Write the digits as indexed shards, and return their pattern."""
    digits = load_digits()
    with sl.ShardWriter(f"{folder}/digits-%02d.tar", max_count=300) as writer:
        for number, (pixels, label) in enumerate(zip(digits.images, digits.target)):
            image = Image.fromarray((pixels * 255 / 16).astype("uint8")).resize((64, 64), Image.BICUBIC)
            writer.write({"__key__": f"{number:04d}", "jpg": image, "cls": int(label)})
    return "digits-{00..05}.tar"


def batches(samples, crop):
    return (
        samples.decode(jpg=crop).to_tuple("jpg", "cls").batched(64).parallel().to_device(DEVICE, normalize="imagenet")
    )


def train(urls, epochs):
    training, held_out = sl.shards(urls, seed=0).split(0.2)
    training = batches(training.shuffle(1000), sl.image.random_resized_crop(16, scale=(0.8, 1.0)))
    held_out = batches(held_out, sl.image.center_crop(16, resize=16))

    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()]
    model = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(512, 10)).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=epochs * len(training))

    start, seen = time.perf_counter(), 0
    for epoch in range(epochs):
        training.set_epoch(epoch)
        for images, labels in training:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            seen += len(labels)
        print(f"  epoch {epoch + 1}/{epochs}  loss {loss.item():.3f}", flush=True)
    rate = seen / (time.perf_counter() - start)
    training.close()

    with torch.no_grad():
        right = torch.cat([model(images).argmax(1) == labels for images, labels in held_out])
    print(f"  held-out accuracy {right.float().mean():.1%} on {len(right)} images, {rate:,.0f} samples/s")


@contextmanager
def serve(folder):
    """A loopback HTTP server for `folder`. Python's own ignores ranges, which an index reads by."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            data, status, headers = read(self.path), 200, {}
            if data is None:
                data, status = b"", 404
            elif asked := self.headers.get("Range"):
                first, _, last = asked.removeprefix("bytes=").partition("-")
                size, data, status = len(data), data[int(first) : int(last) + 1 if last else None], 206
                headers["Content-Range"] = f"bytes {first}-{int(first) + len(data) - 1}/{size}"
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(data)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data if self.command == "GET" else b"")

        do_HEAD = do_GET

        def handle(self):
            with suppress(ConnectionError):  # A reader hangs up when it is closed.
                super().handle()

        def log_message(self, *_):
            pass

    read = {f"/{path.name}": path.read_bytes() for path in Path(folder).iterdir()}.get
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=6)
    epochs = parser.parse_args().epochs
    torch.set_num_threads(1)  # The model is tiny: the cores are better spent on decoding.
    with tempfile.TemporaryDirectory() as folder:
        print("Packing the digits into JPEG shards")
        pattern = pack(folder)
        print(f"Training from disk, on the {DEVICE}")
        train(f"{folder}/{pattern}", epochs)
        with serve(folder) as url:
            print(f"Training from {url}")
            train(f"{url}/{pattern}", epochs)


if __name__ == "__main__":
    main()
