"""Episodes on the nodes of a Ray cluster."""

from longrein.system.extras import require_ray

require_ray("ray")
