"""Writes small TFLite files with random weights, and runs them on LiteRT's reference kernels."""

from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

ACTIVATIONS = {None: 0, "relu": 1, "relu_1": 2, "relu6": 3, "tanh": 4}


class TfliteWriter:
    """Each method adds an operator, and returns the number of the tensor that it computes."""

    def __init__(self, shape, dtype="int8", seed=0, input_dtype=None):
        self.rng, self.dtype = np.random.default_rng(seed), dtype
        self.model, self.graph = schema.ModelT(), schema.SubGraphT()
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []
        self.graph.tensors, self.graph.operators = [], []
        self.input = self.activation([1, *shape], input_dtype)

    def tensor(self, shape, dtype, scales=None, zero_point=0, values=None, axis=0):
        tensor = schema.TensorT()
        tensor.shape, tensor.type = list(shape), getattr(schema.TensorType, dtype.upper())
        tensor.name = str(len(self.graph.tensors))
        if scales is not None:
            tensor.quantization = quantisation = schema.QuantizationParametersT()
            quantisation.scale = np.atleast_1d(scales).astype("f4").tolist()
            quantisation.zeroPoint = [zero_point] * len(quantisation.scale)
            quantisation.quantizedDimension = axis
        if values is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT())
            self.model.buffers[-1].data = np.frombuffer(np.asarray(values, dtype).tobytes(), "u1")
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def activation(self, shape, dtype=None, like=None):
        dtype = dtype or self.dtype
        if dtype == "float32":
            return self.tensor(shape, dtype)
        if like is not None:
            quantisation = self.graph.tensors[like].quantization
            return self.tensor(shape, dtype, quantisation.scale, quantisation.zeroPoint[0])
        zero_point = int(self.rng.integers(-30, 30)) + (128 if dtype == "uint8" else 0)
        return self.tensor(shape, dtype, self.rng.uniform(0.02, 0.05), zero_point)

    def shape(self, tensor):
        return self.graph.tensors[tensor].shape

    def constant(self, values, dtype="int32"):
        return self.tensor(np.shape(values), dtype, values=values)

    def operator(self, name, inputs, output, options=None, **settings):
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, name)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        operator.opcodeIndex = len(self.model.operatorCodes)
        operator.inputs, operator.outputs = inputs, [output]
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            operator.builtinOptions = getattr(schema, f"{options}T")()
            for key, value in settings.items():
                assert hasattr(operator.builtinOptions, key)
                setattr(operator.builtinOptions, key, value)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        return output

    def parameters(self, source, shape, axis=0, per_channel=True):
        count, fan_in = shape[axis], np.prod(shape) / shape[axis]
        bias = self.rng.normal(0, 0.3, count)
        if self.dtype == "float32":
            weights = self.rng.normal(0, fan_in**-0.5, shape)
            return [self.constant(weights, "float32"), self.constant(bias, "float32")]
        scales = self.rng.uniform(0.7, 1.5, count if per_channel else 1) / 73 / fan_in**0.5
        steps = scales * self.graph.tensors[source].quantization.scale[0]
        return [
            self.tensor(shape, "int8", scales, 0, self.rng.integers(-127, 128, shape), axis),
            self.tensor([count], "int32", steps, 0, bias / steps),
        ]

    def _slide(self, source, size, stride, dilation, same, activation):
        spans = (np.array(size) - 1) * dilation + 1
        starts = np.array(self.shape(source)[1:3]) - (0 if same else spans - 1)
        settings = {"padding": int(not same), "strideH": stride[0], "strideW": stride[1]}
        settings["fusedActivationFunction"] = ACTIVATIONS[activation]
        return (-(-starts // stride)).tolist(), settings

    def conv(self, source, channels, size=(3, 3), stride=(1, 1), **options):
        dilation, groups = options.get("dilation", (1, 1)), options.get("groups", 1)
        same, activation = options.get("same", True), options.get("activation")
        counts, settings = self._slide(source, size, stride, dilation, same, activation)
        settings |= {"dilationHFactor": dilation[0], "dilationWFactor": dilation[1]}
        output, depth = self.activation([1, *counts, channels]), self.shape(source)[3]
        if options.get("depthwise"):
            inputs = [source, *self.parameters(source, (1, *size, channels), 3)]
            settings["depthMultiplier"] = channels // depth
            name, kind = "DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions"
        else:
            inputs = [source, *self.parameters(source, (channels, *size, depth // groups))]
            name, kind = "CONV_2D", "Conv2DOptions"
        return self.operator(name, inputs, output, kind, **settings)

    def pool(self, name, source, size=(2, 2), stride=(2, 2), same=False, activation=None):
        counts, settings = self._slide(source, size, stride, (1, 1), same, activation)
        output = self.activation([1, *counts, self.shape(source)[3]], like=source)
        settings |= {"filterHeight": size[0], "filterWidth": size[1]}
        return self.operator(f"{name}_POOL_2D", [source], output, "Pool2DOptions", **settings)

    def reduce(self, name, source, axes, keep=False):
        shape = np.zeros(self.shape(source)).sum(tuple(axes), keepdims=keep).shape
        output = self.activation(shape, like=None if name == "MEAN" else source)
        inputs = [source, self.constant(axes)]
        return self.operator(name, inputs, output, "ReducerOptions", keepDims=keep)

    def dense(self, source, outputs, activation=None, per_channel=False, by_cell=False):
        shape = self.shape(source)
        width = shape[-1] if by_cell else int(np.prod(shape))
        inputs = [source, *self.parameters(source, (outputs, width), 0, per_channel)]
        output = self.activation([*(shape[:-1] if by_cell else [1]), outputs])
        settings = {"fusedActivationFunction": ACTIVATIONS[activation], "keepNumDims": by_cell}
        return self.operator("FULLY_CONNECTED", inputs, output, "FullyConnectedOptions", **settings)

    def add(self, left, right, activation=None):
        output, code = self.activation(self.shape(left)), ACTIVATIONS[activation]
        return self.operator(
            "ADD", [left, right], output, "AddOptions", fusedActivationFunction=code
        )

    def normalise(self, source):
        """Keras's batch normalisation after an activation, which is a MUL and an ADD."""
        for name, options in (("MUL", "MulOptions"), ("ADD", "AddOptions")):
            shape, steps = self.shape(source), self.rng.integers(-60, 128, self.shape(source)[-1])
            constant = self.tensor(steps.shape, "int8", 0.005, -128, steps)
            if self.dtype == "float32":
                constant = self.constant(0.005 * (steps + 128), "float32")
            source = self.operator(name, [source, constant], self.activation(shape), options)
        return source

    def reshape(self, source, *shape):
        output = self.activation([1, *shape], like=source)
        return self.operator("RESHAPE", [source, self.constant([1, *shape])], output)

    def pad(self, source, rows, columns):
        widths = [(0, 0), rows, columns, (0, 0)]
        output = self.activation((np.sum(widths, 1) + self.shape(source)).tolist(), like=source)
        return self.operator("PAD", [source, self.constant(widths)], output)

    def unary(self, name, source, dtype=None):
        return self.operator(name, [source], self.activation(self.shape(source), dtype))

    def softmax(self, source, beta=1.0):
        scale = None if self.dtype == "float32" else 1 / 256
        output = self.tensor(self.shape(source), self.dtype, scale, -128)
        return self.operator("SOFTMAX", [source], output, "SoftmaxOptions", beta=beta)

    def save(self, output, file="model.tflite"):
        self.graph.inputs, self.graph.outputs = [self.input], [output]
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        Path(file).write_bytes(builder.Output())
        return str(file)


def run_litert(file, inputs):
    interpreter = Interpreter(file, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    outputs = []
    for row in inputs:
        interpreter.set_tensor(source["index"], row.reshape(source["shape"]))
        interpreter.invoke()
        outputs.append(interpreter.get_tensor(result["index"]).ravel())
    return np.array(outputs)


def random_inputs(count, size, dtype="int8"):
    rng = np.random.default_rng(1)
    if dtype == "float32":
        return rng.normal(size=(count, size)).astype(dtype)
    return rng.integers(0, 256, (count, size)).astype(dtype)


def residual(dtype="int8", file="model.tflite"):
    net = TfliteWriter([12, 6, 3], dtype)
    first = net.conv(net.input, 4, activation="relu")
    joined = net.add(first, net.conv(net.conv(first, 4, activation="relu6"), 4), "relu")
    down = net.add(net.conv(joined, 6, (1, 1), (2, 2)), net.conv(joined, 6, stride=(2, 2)))
    return net.save(net.dense(net.pool("AVERAGE", down, (3, 2), (2, 1), same=True), 5), file)


def separable(dtype="int8", file="model.tflite"):
    net = TfliteWriter([11 * 7], dtype)
    x = net.conv(net.reshape(net.input, 11, 7, 1), 4, (4, 2), (2, 1), depthwise=True)
    x = net.conv(net.pad(x, (0, 1), (2, 1)), 8, depthwise=True, same=False, activation="relu6")
    x = net.conv(net.conv(x, 6, (1, 1)), 4, (2, 3), dilation=(2, 2), groups=2, activation="relu_1")
    x = net.dense(net.reduce("MEAN", x, [1, 2]), 7, per_channel=True)
    return net.save(net.softmax(x, beta=1.5), file)


def sequence(dtype="int8", file="model.tflite"):
    """Keras's Conv1D holds a sequence as a row, and its MaxPooling1D as a column."""
    net = TfliteWriter([30, 3], dtype)
    x = net.conv(net.reshape(net.input, 1, 30, 3), 5, (1, 5), same=False, activation="relu")
    x = net.pool("MAX", net.reshape(net.normalise(x), 26, 1, 5), (3, 1), (2, 1), same=True)
    x = net.conv(net.reshape(net.unary("RELU", x), 1, 13, 5), 4, (1, 3), (1, 2))
    x = net.dense(net.reshape(x, 7, 4), 6, by_cell=True)
    return net.save(net.dense(net.reduce("REDUCE_MAX", x, [1]), 3), file)


def image_to_image(dtype="int8", file="model.tflite"):
    net = TfliteWriter([8, 5, 2], dtype)
    x = net.add(net.input, net.conv(net.input, 2))
    x = net.pool("MAX", net.pad(x, (3, 1), (1, 0)), stride=(1, 1), activation="relu")
    x = net.conv(net.pad(x, (4, 0), (0, 0)), 3, (2, 2), (3, 1), same=False)
    return net.save(net.reduce("MEAN", x, [2], keep=True), file)


def perceptron(dtype="int8", file="model.tflite"):
    net = TfliteWriter([40], dtype)
    return net.save(net.dense(net.dense(net.dense(net.input, 24, "relu"), 8, "relu6"), 40), file)


MODELS = [residual, separable, sequence, image_to_image, perceptron]
