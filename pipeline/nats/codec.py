"""The encoding of fleet payloads: MessagePack in one Zstandard frame with a checksum."""

from compression import zstd

import msgspec

from tasktap.schemas import wire
from tasktap.schemas.fleet import MAX_PAYLOAD_BYTES

PAYLOAD_DECODE_ERRORS = (ValueError, msgspec.DecodeError, zstd.ZstdError, RecursionError)


class PayloadCodec:
    """An instance is not thread-safe, because it reuses one compressor."""

    def __init__(self) -> None:
        parameters = zstd.CompressionParameter
        self._compressor = zstd.ZstdCompressor(
            options={parameters.compression_level: 1, parameters.checksum_flag: 1}
        )

    def encode_payload(self, content: object) -> bytes:
        return self._compressor.compress(wire.encode(content), zstd.ZstdCompressor.FLUSH_FRAME)

    def decode_payload[Content](self, data: bytes, payload_type: type[Content]) -> Content:
        """Decode the first frame of `data`. libzstd fails a frame that exceeds its declared size."""
        declared_bytes = zstd.get_frame_info(data).decompressed_size
        if declared_bytes is None or declared_bytes > MAX_PAYLOAD_BYTES:
            raise ValueError(
                f"decompressed size is {declared_bytes}, expected at most {MAX_PAYLOAD_BYTES} bytes"
            )
        decompressor = zstd.ZstdDecompressor()
        encoded = decompressor.decompress(data, max_length=declared_bytes + 1)
        if not decompressor.eof:
            raise ValueError("the Zstandard frame is truncated")
        return msgspec.msgpack.decode(encoded, type=payload_type)
