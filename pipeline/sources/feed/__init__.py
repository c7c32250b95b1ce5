"""The `feed` source: the reader side of the feed protocol, with one channel per connection."""
