"""Run gcp-storage-emulator on loopback: `python gcs_emulator.py PORT BUCKET`.

The emulator leaves out some of what GCS documents and shardline uses, so that is added here: a download names its
generation and its encoding, a range past the end gets 416, and `ifGenerationMatch` is honoured.
"""

import http.server
import sys
import threading
from http import HTTPStatus

from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects

_download, _upload_partial = objects.download, objects.upload_partial
_lock = threading.Lock()  # the emulator's storage expects one request at a time


def _stored(storage, bucket, name):
    try:
        return storage.get_file_obj(bucket, name)
    except NotFound:
        return {}


def _unmet(request, stored):
    return request.query.get("ifGenerationMatch", [None])[0] not in (None, stored.get("generation", "0"))


def download(request, response, storage, *args, **kwargs):
    with _lock:
        stored = _stored(storage, request.params["bucket_name"], request.params["object_id"])
        start = (request.get_header("range", None) or "").removeprefix("bytes=").partition("-")[0]
        if not stored:
            response.status = HTTPStatus.NOT_FOUND
        elif _unmet(request, stored):
            response.status = HTTPStatus.PRECONDITION_FAILED
        elif start and int(start) >= int(stored["size"]):
            response.status = HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
        else:
            _download(request, response, storage, *args, **kwargs)
            response["X-Goog-Generation"] = stored["generation"]
            if stored.get("contentEncoding"):
                response["Content-Encoding"] = stored["contentEncoding"]


def upload_partial(request, response, storage, *args, **kwargs):
    _ = request.data  # received before the lock is taken
    with _lock:
        try:
            pending = storage.get_resumable_file_obj(request.query["upload_id"][0])
        except NotFound:
            pending = None
        if pending and _unmet(request, _stored(storage, pending["bucket"], pending["name"])):
            response.status = HTTPStatus.PRECONDITION_FAILED
        else:
            _upload_partial(request, response, storage, *args, **kwargs)


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256


if __name__ == "__main__":
    objects.download, objects.upload_partial, http.server.HTTPServer = download, upload_partial, Server
    from gcp_storage_emulator.server import create_server  # its routes take the handlers as they are now

    create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket=sys.argv[2]).start()
    threading.Event().wait()
