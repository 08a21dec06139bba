"""A codec as a user might write it, with a context that grows, is replaced, and is sometimes dropped."""

import zlib

import numpy as np

from sb3buf import codecs


class Album(codecs.Codec):
    """A record is where an earlier frame lies in the context, and the deflated difference from that frame."""

    name, traits = "album", codecs.Traits(lossless=True)

    def encode(self, frame):
        return frame.tobytes()

    def decode(self, data, out):
        out.flat = np.frombuffer(data, out.dtype)
        return out

    def start_encoding(self, frame, streams, claim):
        return AlbumEncoder(self, frame, claim)

    def decode_batch(self, batch):
        for record, context, out in batch.records():
            end, flat = int.from_bytes(record[:4], "little"), out.reshape(-1).view(np.uint8)
            assert end or not len(context), "this record was written without a context"
            flat[:] = np.frombuffer(zlib.decompress(record[4:]), np.uint8)
            flat ^= context[end - len(flat) : end] if end else 0


class AlbumEncoder(codecs.Encoder):
    def __init__(self, codec, frame, claim):
        super().__init__(codec, frame)
        self.claim, self.batches = claim, 0

    def encode_batch(self, frames, streams):
        frames = [np.frombuffer(frame.tobytes(), np.uint8) for frame in frames]
        self.batches += 1
        if self.batches % 7 == 0:
            self.context = None
        elif frames and self.batches % 2:
            self.claim(frames[0].size)
            if self.context is None or self.batches % 5 == 0:
                self.context = codecs.Context(frames[0].copy(), frames[0].size)
            else:
                self.context.data = np.concatenate([self.context.data, frames[0]])
                self.context.used = self.context.data.size
        end = self.context.used if self.context else 0
        key = self.context.data[end - self.frame.nbytes : end] if end else 0
        return [end.to_bytes(4, "little") + zlib.compress(frame ^ key, 1) for frame in frames]
