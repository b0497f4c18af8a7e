"""A Ray cluster on this machine that talks to loopback alone. Import this before Ray.

With its defaults, Ray opens a socket to a public address to learn its own, and asks the clouds'
metadata services where it runs, even with usage statistics off.
"""

import contextlib
import logging
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, Ray then takes loopback as its own.
    "RAY_ENABLE_AUTO_CONNECT": "0",  # Ray must not start itself, with its defaults.
    # A new worker takes seconds to import torch, so keep idle ones, and let none starve.
    "RAY_idle_worker_killing_time_threshold_ms": "600000",
    "RAY_worker_niceness": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
if "ray" in sys.modules and not SETTINGS.items() <= os.environ.items():
    raise ImportError("import local_ray before ray, which reads its settings when it is imported.")
os.environ.update(SETTINGS)


@contextlib.contextmanager
def local_cluster(num_cpus=2, object_store_memory=300 * 2**20):
    """Start Ray, and shut it down when the block ends."""
    import ray
    import ray.data

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        # Ray asks no cloud if this file says where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        # torch's process group asks DNS for loopback's name. With no attempts, glibc sends nothing.
        with mock.patch.dict(os.environ, HOME=home, RES_OPTIONS="attempts:0"):
            try:
                ray.init(
                    address="local",
                    include_dashboard=False,
                    _node_ip_address="127.0.0.1",
                    num_cpus=num_cpus,
                    object_store_memory=object_store_memory,
                    _temp_dir=home,
                    logging_level="ERROR",
                    log_to_driver=False,
                )
                ray.data.DataContext.get_current().enable_progress_bars = False
                for name in "ray.data", "ray.train":
                    logging.getLogger(name).setLevel(logging.ERROR)
                yield
            finally:
                ray.shutdown()
