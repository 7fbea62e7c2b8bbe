"""From files and arrays to a rank's shard. Nothing here knows about training."""
