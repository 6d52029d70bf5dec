"""What proxygen keeps on disk: folders, receipts and shards. Nothing here imports torch."""
