"""The default policy's tuned constants. docs/routing.md gives what each is worth.

Constants that bound memory or CPU, or belong to an estimator, stay beside their code.
"""

# Prices
LEAST_GPU_PRICE = 2.0
MOST_GPU_PRICE = 20.0
"""What a second of work is charged: on an idle fleet, and near capacity."""
CROWDING = 0.25
"""What it is charged besides on a worker whose cache is full, so that empty caches fill first."""
SPILL_SECONDS = 0.1
"""For giving up a hit, however short, so that noise in learned speeds does not outbid it."""
LINK_PRICE = 2.0
"""What a second of a transfer is charged: the request waits, and so may the next transfer."""
LEAST_PULL = 256
"""In tokens."""
DECODER_PREFILL_PRICE = 2.0
"""What a second of prefill is charged besides, on a worker whose role is to decode."""
LEAST_STALL_PRICE = 0.1
"""What a second added to a stream is worth, beside one added to a first token, at the least."""
TPOT_PENALTY = 4.0
"""For each stream that would miss the TPOT target, in TTFT targets."""
RENT_SECONDS = 60.0
"""The half-life of the waiting that counts towards a copy of a prefix."""
STALE_SECONDS = 30.0
"""The half-life of what was learned of a worker that is no longer used."""
SHORTLIST = 3
"""In a large fleet, only this many workers of each kind are priced: holders, idlest, any."""

# Room on a worker
LEAD_SECONDS = 0.1
"""The prefill that it may have in hand: enough that it never waits for the gateway."""
CACHE_MARGIN = 0.03
LATE_CACHE_MARGIN = 0.1
"""The share of its KV cache that must stay free. The second is for late requests in overload."""

# Pacing, in overload
TPOT_MARGIN = 0.8
"""Streams are paced to this share of the target, as they vary around their mean."""
STEP_SHARE = 0.85
LATE_STEP_SHARE = 0.75
"""The share of that pace that decoding alone may take."""
STALL_SHARE = 0.05
"""How far behind that pace a worker's streams may be, as a share of a usual answer's time."""

# Who waits
OVERDUE_SHARE = 0.02
"""In overload: the work kept for overdue requests, as a share of all other work."""
HARMLESS_PREFILL = 0.5
"""In TTFT targets. A shorter prefill is never held for the cache's sake."""
HARMFUL_DAMAGE = 0.3
"""As a share of its own prefill: what a late request may evict while caches thrash."""
YIELD_RATIO = 2.0
"""A late request gives way to one at another gateway that is on time, or this much cheaper."""

# Pressure
WINDOW_SECONDS = 10.0
WINDOW_REQUESTS = 100
"""Demand is a mean over the longer of these."""
OVERLOAD_BEGINS = 1.1
OVERLOAD_ENDS = 1.0
"""In utilization. Pacing costs throughput, so it would make a fleet that just keeps up refuse."""
THRASH_BEGINS = 0.3
THRASH_ENDS = 0.1
"""The share of requests that find their session evicted."""
