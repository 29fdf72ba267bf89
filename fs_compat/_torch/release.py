"""The installed torch's version."""

import torch

RELEASE = str(torch.__version__)
