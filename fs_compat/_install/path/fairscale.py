"""What a child process finds as `fairscale`. It puts fs_compat in its own place."""

import sys

from fs_compat._install import install

del sys.modules[__name__]
install()
