_target_: chunkreuse.baselines.KVPacket
weights: null  # from chunkreuse-train
encode_after: nothing
header: 8  # learned embeddings before each chunk
trailer: 8  # and after it
