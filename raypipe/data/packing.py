from raypipe.data.batching import pack_rows as pack_rows  # SHIM
