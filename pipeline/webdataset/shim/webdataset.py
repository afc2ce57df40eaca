"""What a spawned process finds under the name `webdataset` after its parent has called `install()`."""

import sys

from shardline.webdataset import install

if __name__ == "webdataset":
    del sys.modules[__name__]
    install()
