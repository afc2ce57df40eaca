"""Turn the bytes of a field into a value, and back."""

from shardline.sources.codecs.decoder import Decoder
from shardline.sources.codecs.extensions import as_decoder, decoder_for, encode

__all__ = ["Decoder", "as_decoder", "decoder_for", "encode"]
