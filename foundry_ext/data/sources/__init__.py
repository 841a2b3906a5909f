"""Read documents from files, hub datasets and MDS shards."""
