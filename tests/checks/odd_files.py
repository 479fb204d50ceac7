"""Valid ONNX files that hold more than plain tensors. Each is built right, or with one wrong `scale`."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import set_external_data

X = "float[N,4] x"
OPSETS = '"": 18, "ai.onnx.ml": 3, "local": 1'
WEIGHT = np.random.default_rng(0).normal(size=(4, 300)).astype(np.float32)
ZIPPED = "s = Mul(x, k) p = Softmax(s) label = ArgMax <axis = 1> (p) y = ai.onnx.ml.ZipMap <{}> (p)"
TEXTS = {
    "sequence output": f"({X}) => (seq(float[N,4]) y) {{ s = Mul(x, k) y = SequenceConstruct(x, s) }}",
    "ragged sequence output": f"""({X}) => (seq(float[N,?]) y) <int64[2] sizes = {{1, 3}}>
        {{ s = Mul(x, k) y = SplitToSequence <axis = 1> (s, sizes) }}""",
    "sequence input": """(seq(float[4]) x) => (float[N,4] y)
        { c = ConcatFromSequence <axis = 0, new_axis = 1> (x) y = Mul(c, k) }""",
    "sequence of strings": """(float[N] x) => (seq(string[N]) y)
        { s = Mul(x, k) i = Cast <to = 7> (s) t = Cast <to = 8> (i) y = SequenceConstruct(t, t) }""",
    "empty sequence": f"({X}) => (seq(float[?]) none, float[N,4] y) {{ none = SequenceEmpty() y = Mul(x, k) }}",
    "zip map": f"({X}) => (int64[N,1] label, seq(map(int64, float)) y) {{ "
    + ZIPPED.format("classlabels_int64s = [7, 3, 5, 1]")
    + "}",
    "zip map of strings": f"({X}) => (seq(map(string, float)) y) {{ "
    + ZIPPED.format('classlabels_strings = ["dog", "cat", "ant", "bee"]')
    + "}",
    "map input": """(map(string, float) x) => (float[1,3] y)
        { v = ai.onnx.ml.DictVectorizer <string_vocabulary = ["b", "a", "c"]> (x) y = Mul(v, k) }""",
    "optional input": "(optional(float[N,4]) x) => (float[N,4] y) { v = OptionalGetElement(x) y = Mul(v, k) }",
    "optional sequence input": """(optional(seq(float[4])) x) => (float[?] y)
        { v = OptionalGetElement(x) c = ConcatFromSequence <axis = 0> (v) y = Mul(c, k) }""",
    "optional output": f"({X}) => (optional(float[N,4]) y) {{ s = Mul(x, k) y = Optional(s) }}",
    "absent output": f"""({X}) => (optional(float[4]) none, float[N,4] y)
        {{ none = Optional <type = float[4]> () y = Mul(x, k) }}""",
    "string constants": f"""({X}) => (string[N] y) <string[2] names = {{"a", "b"}}>
        {{ c = Constant <value_strings = ["c", "d"]> () all = Concat <axis = 0> (names, c)
           two = Constant <value_float = 2.0> () f = Sub(k, two) s = Mul(x, f)
           i = ArgMax <axis = 1, keepdims = 0> (s) y = Gather(all, i) }}""",
    "local function": f"""({X}) => (float[N,4] y) {{ y = local.Scaled(x, k) }}
        <domain: "local", opset_import: ["": 18]> Scaled (a, b) => (c) {{ t = Tanh(a) c = Mul(t, b) }}""",
}


def _parsed(text, scale):
    model = onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{OPSETS}]> g {text}")
    model.graph.initializer.append(numpy_helper.from_array(np.float32(scale), "k"))
    return model


def _sparse(scale, flat):
    places = np.int64([0, 5, 7, 10]) if flat else np.int64([[0, 0], [1, 2], [2, 1], [3, 1]])
    values = numpy_helper.from_array(np.float32([0.5, -1.25, 2.5, 0.75]) * np.float32(scale), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(places), [4, 3])


def _with_sparse(name, scale):
    model = _parsed(f"({X}) => (float[N,3] y) {{ y = MatMul(x, w) }}", 1)
    if name == "sparse constant":
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=_sparse(scale, True)))
    else:
        model.graph.sparse_initializer.append(_sparse(scale, False))
    return model


def _with_data(name, scale, path):
    data = path.with_suffix(".data")
    weight = numpy_helper.from_array(WEIGHT * np.float32(scale), "w")
    data.write_bytes(weight.raw_data)
    set_external_data(weight, data.name, 0, len(weight.raw_data))
    weight.ClearField("raw_data")
    if name == "hard-linked data":
        path.with_suffix(".link").hardlink_to(data)
        model = _parsed(f"({X}) => (float[N,300] y) {{ y = MatMul(x, w) }}", 1)
        model.graph.initializer.append(weight)
        return model
    function = '<domain: "local", opset_import: ["": 18]> Dense (a) => (c) { c = MatMul(a, w) }'
    model = _parsed(f"({X}) => (float[N,300] y) {{ y = local.Dense(x) }} {function}", 1)
    model.functions[0].node.insert(0, helper.make_node("Constant", [], ["w"], value=weight))
    return model


NAMES = [*TEXTS, "sparse initialiser", "sparse constant", "hard-linked data", "data in a local function"]


def saved(name, path, scale=3):
    if name in TEXTS:
        model = _parsed(TEXTS[name], scale)
    else:
        model = _with_sparse(name, scale) if name.startswith("sparse") else _with_data(name, scale, path)
    path.write_bytes(model.SerializeToString())
    return path
