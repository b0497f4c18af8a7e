"""What `import tensordict` gives after `install()`, without changing this process."""

from types import SimpleNamespace

from tdinterop.compat._names import MODULES

lib = SimpleNamespace(**MODULES["tensordict"], nn=SimpleNamespace(**MODULES["tensordict.nn"]))
