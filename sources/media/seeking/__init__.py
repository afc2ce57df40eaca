"""Read a video's own index, and fetch and decode only the packets that are needed."""
