from octavo.quant.convert import *
from octavo.quant.linear import linear
from octavo.core.cpu.count import *
from octavo.attention.fused import *
