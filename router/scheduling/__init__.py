"""When each request starts, and the load that it puts on its worker. No I/O."""
