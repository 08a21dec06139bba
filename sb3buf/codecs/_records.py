"""The two tables through which a store and a codec exchange whole batches.

A *record* is one encoded frame. Both tables are int64, one row to a frame.
"""

# Kinds of record.
KEY = 0  # decodes alone
DELTA = 1  # continues the records since the last key; without bytes, it repeats the frame before
BLANK = 2  # all zeros; no bytes
RAW = 3  # the frame's own bytes

# Jobs: frames to encode. The store proposes KEY, DELTA or BLANK; the encoder settles the kind and
# says where the record ends in its payload. BLANK and RAW records take no room there.
JOB_STREAM, JOB_FRAME, JOB_KIND, JOB_END, JOB_COLUMNS = range(5)

# Spans: frames to decode. A span covers a key and the deltas up to the wanted frame, which goes to
# SPAN_TARGET in the output. A negative size asks instead for a copy of that many bytes from
# SPAN_SOURCE in the output. At least PADDING readable bytes follow every span.
SPAN_SOURCE, SPAN_SIZE, SPAN_TARGET, SPAN_CONTEXT, SPAN_CONTEXT_SIZE, SPAN_COLUMNS = range(6)
PADDING = 8
