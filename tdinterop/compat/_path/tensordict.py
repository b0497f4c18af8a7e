"""What `import tensordict` finds in the children of a process that called `install()`."""

import sys

from tdinterop.compat import install

# An import gives whatever is under its name in `sys.modules` when the file has run.
del sys.modules[__name__]
install()
