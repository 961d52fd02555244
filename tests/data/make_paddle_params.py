"""Writes the paddle_params_* files in the current folder. It needs paddlepaddle, which the tests do not.

FLAGS_enable_pir_api=1 python make_paddle_params.py json
FLAGS_enable_pir_api=0 python make_paddle_params.py pdmodel
"""

import sys
import traceback

import numpy as np
import paddle

# Neither the order of creation nor a natural sort is the order in the file.
PARAMETERS = [
    ("linear_2.b_0", (3,), "float32"),
    ("linear_10.b_0", (3,), "float32"),
    ("linear_1.w_0", (2, 3), "float64"),
    ("Zeta", (130,), "float16"),
    ("codes", (2, 1, 4), "int32"),
    ("brain", (5,), "bfloat16"),
    ("steps", (), "int64"),
]

traceback.extract_stack = lambda: []  # a .pdmodel would record the paths of the machine that wrote it
paddle.enable_static()
x, outputs = paddle.static.data("x", [1], "float32"), []
for name, shape, dtype in PARAMETERS:
    attr = paddle.ParamAttr(name, paddle.nn.initializer.Constant(0), trainable=False)
    parameter = paddle.static.create_parameter(shape, dtype, attr=attr)
    outputs.append(x + paddle.cast(parameter, "float32"))
executor = paddle.static.Executor(paddle.CPUPlace())
for index, (name, shape, dtype) in enumerate(PARAMETERS):
    values = np.array(np.arange(np.prod(shape)).reshape(shape) + 10 * index, "float32")
    values = (values.view("uint32") >> 16).astype("uint16") if dtype == "bfloat16" else values.astype(dtype)
    paddle.static.global_scope().var(name).get_tensor().set(values, paddle.CPUPlace())
paddle.static.save_inference_model(f"paddle_params_{sys.argv[1]}", [x], outputs, executor)
