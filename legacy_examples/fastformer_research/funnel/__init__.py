from .backbone import *
from .heads import *
