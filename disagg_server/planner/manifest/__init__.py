"""Read and edit Dynamo's DynamoGraphDeployment files.

The names in `__all__` are the public API. The modules of this package are not.
"""

from disagg_server.planner.manifest.manifest import Manifest
from disagg_server.planner.manifest.values import Info, ManifestError, Parallelism, Worker

__all__ = ["Info", "Manifest", "ManifestError", "Parallelism", "Worker"]
